"""Every pass reads and edits its graph with these tools."""

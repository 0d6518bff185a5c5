"""The caller's side of an engine turns requests into sequences, and sampled tokens into outputs."""

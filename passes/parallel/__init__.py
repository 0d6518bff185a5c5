"""These passes shard a graph over several ranks."""

"""These are the formats of compressed weights and KV caches, and the ops that read them."""

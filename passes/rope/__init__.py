"""These passes give each token its own position and RoPE table."""

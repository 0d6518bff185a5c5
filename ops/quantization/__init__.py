"""This package has the formats of quantized weights and KV caches, and the ops that read them."""

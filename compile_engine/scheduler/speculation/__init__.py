"""Speculative decoding adds draft tokens to a step. Every row is sampled as usual, so drafts change no result."""

"""This package reads a model through transformers: its structure, its weights, its tokenizer and its RoPE code."""

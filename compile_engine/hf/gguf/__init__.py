"""A GGUF file is read as a transformers config, a tokenizer and weights."""

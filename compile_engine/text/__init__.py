"""Text to token ids and back: tokenising, chat templates, incremental decoding and stop strings."""

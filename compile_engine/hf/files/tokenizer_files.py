"""These files make up a tokenizer. Their names stand apart, so that a server knows them without transformers."""

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")
SETTINGS_FILES = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
PROCESSOR_FILES = ("chat_template.json", "processor_config.json", "preprocessor_config.json")

"""This package handles text: tokenizers, chat templates, grammars, and the parsing of replies."""

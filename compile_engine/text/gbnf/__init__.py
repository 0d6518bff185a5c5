"""This package translates llama.cpp's GBNF to llguidance's Lark, so that both accept the same texts."""

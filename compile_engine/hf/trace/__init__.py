"""An unmodified transformers model is traced here, with markers where the passes will rewrite it."""

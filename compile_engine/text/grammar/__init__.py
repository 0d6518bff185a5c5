"""This package turns response formats and tools into grammars, which constrain what is sampled."""

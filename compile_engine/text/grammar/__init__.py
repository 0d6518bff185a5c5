"""Response formats and tools become grammars, which constrain what is sampled."""

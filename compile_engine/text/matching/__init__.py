"""This package runs llguidance: in this process for a plain grammar, and in limited processes for any other."""

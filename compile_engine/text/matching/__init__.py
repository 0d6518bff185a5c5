"""Runs llguidance: in this process for a plain grammar, and in processes with limits for any other."""

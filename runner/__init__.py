"""Runs a step: holds the KV memory, turns a plan into metadata, calls the program and samples."""

"""This package turns a conversation into a prompt, through a chat template that it first probes."""

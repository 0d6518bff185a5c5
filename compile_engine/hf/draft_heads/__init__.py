"""A draft head is one decoder layer that drafts from the hidden states of the served model."""

"""A reply is taken apart as it streams, into reasoning, text and tool calls."""

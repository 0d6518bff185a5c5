"""This package takes a reply apart as it streams, into reasoning, text and tool calls."""

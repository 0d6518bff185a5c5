"""Runs chat templates, which are programs, within bounds on time and memory."""

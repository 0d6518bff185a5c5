"""This package runs chat templates, which are programs, within limits on time and memory."""

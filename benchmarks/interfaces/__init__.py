"""This package times each feature of a request through Python, HTTP and the command line."""

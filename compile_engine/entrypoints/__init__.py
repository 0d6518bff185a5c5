"""This package has what users call: `load`, `Engine` and the commands."""

"""Start-up takes a model's name and the options to an engine that has run every kind of step once."""

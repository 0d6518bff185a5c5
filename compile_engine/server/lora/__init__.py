"""A server loads, uploads and unloads adapters here, inside its adapter root."""

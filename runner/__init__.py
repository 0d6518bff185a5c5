"""The runner runs steps on one device: it turns a plan into metadata, calls the model's programs, and samples."""

"""The compile cache keeps traces, libraries and packed weights on disk, for the next start."""

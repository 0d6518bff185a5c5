"""A user's own passes and ops run through these modules."""

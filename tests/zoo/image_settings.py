"""What makes a type's tiny model and its processor fit each other. See image_models.py for the keys."""

SETTINGS = {}

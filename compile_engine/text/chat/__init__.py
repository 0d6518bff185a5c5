"""A conversation becomes a prompt through the model's chat template, which is first learned by probing."""

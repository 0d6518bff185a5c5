"""OpenAI's API over HTTP. The web framework is imported here only, and this package only when a server starts."""

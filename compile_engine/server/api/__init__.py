"""These are the request bodies and the replies of OpenAI's and Anthropic's APIs."""

"""This package serves OpenAI's and Anthropic's APIs over HTTP.

No other package imports the web framework, and this one is imported only when it is used.
"""

"""This module has the request bodies of the routes that pool hidden states."""

from compile_engine.server.api.protocol import EmbeddingRequest, RerankRequest

__all__ = ["EmbeddingRequest", "RerankRequest"]

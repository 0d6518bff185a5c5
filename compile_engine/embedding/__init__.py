"""Embeddings and reranking, as sentence-transformers computes them."""

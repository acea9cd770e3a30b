"""Retrieval: the knowledge base, programs that rank it, and how they are learned."""

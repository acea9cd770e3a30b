"""The knowledge base and its indexes."""

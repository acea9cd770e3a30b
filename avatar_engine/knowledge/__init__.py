"""The knowledge base: nodes, text indexes, vectors, entity linking and the graph."""

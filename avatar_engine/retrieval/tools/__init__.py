"""Tools over a knowledge base."""

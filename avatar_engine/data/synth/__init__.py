"""Queries for any knowledge base, with exact answers and no language model."""

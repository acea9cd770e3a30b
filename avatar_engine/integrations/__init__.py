"""The engine inside other libraries."""

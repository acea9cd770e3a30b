"""Comparators that edit what a model reads, and the evidence that they count."""

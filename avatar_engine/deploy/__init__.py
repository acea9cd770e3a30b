"""Bundles, and serving an actor."""

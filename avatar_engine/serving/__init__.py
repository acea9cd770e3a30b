"""Bundles, and the server that answers with one."""

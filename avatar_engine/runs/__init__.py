"""Putting the parts together to start, resume, load, benchmark and export runs."""

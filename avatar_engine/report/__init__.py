"""Showing runs, policies and trajectories to people."""

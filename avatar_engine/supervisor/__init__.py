"""Watching an agent's steps: a filter that needs no model, and the interventions."""

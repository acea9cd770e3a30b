"""Watching an agent's steps: the triggers, the interventions, and shortening observations."""

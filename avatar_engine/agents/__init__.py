"""Actors in which a language model answers: the built-in agent and the reader."""

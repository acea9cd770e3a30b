"""The public verbs. They wire the layers together."""

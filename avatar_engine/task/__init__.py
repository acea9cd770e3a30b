"""Tasks: reading and checking them, the ready ones, and query synthesis."""

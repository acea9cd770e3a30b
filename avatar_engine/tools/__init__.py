"""What an actor can call."""

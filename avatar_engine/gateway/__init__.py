"""The gateway: an OpenAI-compatible address through which a user's own agent calls its model."""

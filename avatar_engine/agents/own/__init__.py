"""A user's own agent, as a function or a command, whose named texts are optimized."""

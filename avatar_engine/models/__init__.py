"""Models that the engine calls, and the cache of their results."""

"""Models that run in this process, by transformers or vLLM."""

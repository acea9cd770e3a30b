"""The loop and its parts: evidence, comparators, weight fitting, gate, memory, bench."""

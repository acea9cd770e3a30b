"""The search loop, with its gate, guards and records. It works for any actor."""

"""The program actor: a node's score is a weighted sum of signals."""

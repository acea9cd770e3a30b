"""Running a program: a weighted sum of signals over the nodes."""

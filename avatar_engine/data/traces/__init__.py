"""Traces: the exports of tracing tools as spans and scores, and each trace as a trajectory."""

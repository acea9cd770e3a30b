"""The DuckDB store of runs, policies, comparisons, trajectories and steps."""

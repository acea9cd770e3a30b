"""ET-Agent's data flywheel: making and refining trajectories over the store."""

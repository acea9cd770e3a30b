"""Moving experience into weights: the flywheel, fine-tuning, RL, and their schedule."""

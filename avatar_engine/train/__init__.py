"""Moving experience into weights: the flywheel, fine-tuning, RL, and the cycle of them."""

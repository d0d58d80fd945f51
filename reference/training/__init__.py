"""One timed training run."""

"""What a run will need and whether it fits, from arithmetic alone."""

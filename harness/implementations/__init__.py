"""Help for vendors who bring their own code."""

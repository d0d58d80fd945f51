"""The fractal data set: how it is made and how it is stored."""

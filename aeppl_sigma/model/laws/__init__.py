"""The densities of random variables and of their composites."""

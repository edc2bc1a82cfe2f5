"""Runs a reference in float64, with and without the rounding errors that a right kernel may make."""

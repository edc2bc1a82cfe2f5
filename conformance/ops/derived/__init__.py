"""A tolerance for any kernel, derived from the plain torch function that is its reference."""

"""Which scales and elements are right, for each kind of scale."""

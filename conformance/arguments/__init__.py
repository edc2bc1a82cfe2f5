"""Reads a caller's torch tensors as the bits and plain matrix products that the checks judge."""

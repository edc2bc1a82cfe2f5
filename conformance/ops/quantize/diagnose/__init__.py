"""Finds out what a wrong quantiser does."""

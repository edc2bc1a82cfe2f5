"""Watches the torch operations that a reference calls."""

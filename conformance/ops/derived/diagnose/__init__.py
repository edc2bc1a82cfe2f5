"""Explains the failure of any kernel."""

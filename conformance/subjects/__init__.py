"""Thin adapters from the libraries under test to the signatures of our checks. Private."""

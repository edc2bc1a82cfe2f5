"""Runs any check on a subject, judges it and says what is wrong. It never asks which operation that is."""

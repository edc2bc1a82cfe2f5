"""Runs any check on a kernel, judges it and says what is wrong. It never asks which operation that is."""

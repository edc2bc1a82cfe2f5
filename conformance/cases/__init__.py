"""Directed corpora and Hypothesis strategies, built on the host. Private."""

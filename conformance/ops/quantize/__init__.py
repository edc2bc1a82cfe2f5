"""Quantisers, which return codes and scales, and their inverses."""

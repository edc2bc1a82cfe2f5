"""Element-wise casts."""

"""What the cast and the quantiser checks have in common."""

"""The inputs on which any kernel is tried."""

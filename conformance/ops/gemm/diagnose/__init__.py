"""Finds out what a wrong GEMM does."""

"""Decides whether a GEMM's outputs are right."""

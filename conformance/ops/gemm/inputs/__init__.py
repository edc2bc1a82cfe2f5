"""The inputs of the GEMM check."""

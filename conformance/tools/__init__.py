"""What measures a GEMM's arithmetic, or advises on it, without judging anything."""

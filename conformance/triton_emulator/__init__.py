"""Runs the IR that Triton's compiler emits for a GPU, on a CPU. Only `hooks` imports Triton."""

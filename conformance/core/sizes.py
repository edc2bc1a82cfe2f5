"""Arithmetic on sizes."""

Shape = tuple[int, ...]


def ceil_div(size: int, part: int) -> int:
    """How many parts it takes to cover `size`."""
    return (size + part - 1) // part


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple

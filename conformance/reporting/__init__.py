"""Views of stored reports: tables, HTML, diff and audit. They import neither torch nor Numba. Private."""

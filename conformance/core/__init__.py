"""Plain data that every other part uses: formats, scalings, records and errors."""

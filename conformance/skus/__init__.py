"""The SKU registry, what each SKU supports, and device detection. Private."""

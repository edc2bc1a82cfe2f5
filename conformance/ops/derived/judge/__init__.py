"""The exact result of a reference, and the limits that a kernel's result must keep to."""

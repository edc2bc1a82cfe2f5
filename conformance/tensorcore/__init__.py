"""A bit-exact model of NVIDIA tensor cores, the plans that compose it, and error bounds. Private."""

"""The inputs of the quantiser check."""

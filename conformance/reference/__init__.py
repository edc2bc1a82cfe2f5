"""The float64 truth. The names exported here are public; the modules are not."""

from conformance.reference.mx import mx_cast, swizzle_scales, unswizzle_scales
from conformance.reference.rounding import cast, decode

__all__ = ["cast", "decode", "mx_cast", "swizzle_scales", "unswizzle_scales"]

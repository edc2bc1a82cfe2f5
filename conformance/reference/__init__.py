"""The float64 truth. The names exported here are public; the modules are not."""

from conformance.reference.mx import mx_cast
from conformance.reference.rounding import cast, decode
from conformance.reference.tiles import swizzle_scales, unswizzle_scales

__all__ = ["cast", "decode", "mx_cast", "swizzle_scales", "unswizzle_scales"]

"""The shapes of a GEMM's sweep. Its rows and columns repeat a small pool, so one reference serves any M and N."""

from dataclasses import replace

from conformance.core.sizes import Shape
from conformance.engine.shapes import COLUMNS, DEPTH, ROWS, Space

# A swept input repeats a small base matrix, the pool. Its sides are prime, so that no tile size divides them.
# For a large K the pool is smaller, because its float64 reference is slow.
_SIDES, _SMALLER_SIDES, _LONG_K = (61, 67), (13, 17), 1024
AXES = (replace(ROWS, name="M"), replace(COLUMNS, name="N"), DEPTH)

_QUICK_LANDMARKS = (
    # Decoding at a model's width, where libraries have a kernel for each range of batch sizes.
    *((m, 4096, 4096) for m in (1, 7, 16, 32, 61, 256)),
    # Prefill, an MLP's down projection, a vocabulary, and a long prompt.
    *((2176, 2048, 2048), (3, 1024, 14_336), (5, 32_896, 128), (8200, 136, 128)),
    # A long ragged K, with more than one tile each way.
    (17, 25, 32_771),
)
# The layers of Llama 3 8B and DeepSeek-V3, from decoding to prefill.
_LAYERS = ((4096, 4096), (6144, 4096), (14_336, 4096), (4096, 14_336), (576, 7168), (7168, 2048))
_FULL_LANDMARKS = (*((m, n, k) for m in (1, 8, 48, 333) for n, k in _LAYERS), (4096, 4096, 4096), (4096, 4096, 14_336))
# Moving an element costs about as much as this many of a CPU's multiply-adds.
_MULTIPLIES_PER_ELEMENT = 128


def _work(shape: Shape) -> int:
    m, n, k = shape
    return m * k + k * n + 2 * m * n + m * n * k // _MULTIPLIES_PER_ELEMENT


QUICK = Space(AXES, _QUICK_LANDMARKS, _work, 5 << 20, batch=(256, 512, 4096))
FULL = Space(AXES, _QUICK_LANDMARKS + _FULL_LANDMARKS, _work, 40 << 20, batch=(256, 4096, 4096))


def pool_shape(k: int, exact: bool) -> Shape:
    """The shape of the small product whose rows and columns a large one repeats."""
    rows, cols = _SMALLER_SIDES if k >= _LONG_K else _SIDES
    # Each row of a probe holds few terms, so it keeps all its rows.
    return _SIDES[0] if exact else rows, cols, k

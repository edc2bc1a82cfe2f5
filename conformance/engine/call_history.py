"""Inputs that show whether a result depends on earlier calls, on chance, or on the other rows of its batch."""

from collections.abc import Iterator
from itertools import islice

from conformance.core.sizes import Shape, round_up
from conformance.engine import sweep
from conformance.engine.accepts import Accepts
from conformance.engine.parts import Sweep
from conformance.engine.samples import Sample
from conformance.skus.context import BRIEF

# So many of the sweep's shapes are run on reused tensors, and run twice, unless the caller requires the property.
_SHAPES = 8
# A kernel usually has a path of its own for each of these batch sizes.
_BATCHES = (1, 8, 32, 128)
_REQUIRED_BATCHES = (1, 2, 3, 4, 7, 8, 16, 17, 32, 33, 64, 65, 128, 129, 256, 512, 1024)


def _some_shapes(part: Sweep, accepts: Accepts, depth: str) -> list[Shape]:
    """Shapes of the sweep, spread from cheap to costly, without the models' own, which cost the most."""
    space, shapes = sweep.planned(part, accepts, depth)
    shapes = [shape for shape in shapes if space.work(shape) <= space.most_work] or shapes[:1]
    chosen = shapes[:1] if depth == BRIEF else shapes[:: -max(len(shapes) // _SHAPES, 1)][:_SHAPES]
    # Each runs in two stages.
    while len(chosen) > 1 and 2 * sum(map(space.work, chosen)) > space.work_to_repeat:
        chosen = chosen[1:]
    return chosen


def one_at(part: Sweep, shape: Shape) -> Iterator[Sample]:
    """The first input of a shape, which has random values."""
    return islice(part.at_shape(shape, 0), 1)


def reused(part: Sweep, accepts: Accepts, depth: str) -> Iterator[Sample]:
    for shape in _some_shapes(part, accepts, depth):
        for sample in one_at(part, shape):
            yield sample.under(reused=True)


def properties(part: Sweep, accepts: Accepts, depth: str) -> Iterator[tuple[str, bool, Iterator[Sample]]]:
    """Each property of a kernel, whether the caller requires it, and the inputs that test it."""
    yield "deterministic", accepts.deterministic, _repeated(part, accepts, depth)
    batches = list(_batches(part, accepts, depth)) if part.first_rows else []
    if batches:
        samples = (sample.under(fewer_rows=rows) for shape, rows in batches for sample in one_at(part, shape))
        yield "batch_invariant", accepts.batch_invariant, samples


def _repeated(part: Sweep, accepts: Accepts, depth: str) -> Iterator[Sample]:
    shapes = sweep.planned(part, accepts, depth)[1] if accepts.deterministic else _some_shapes(part, accepts, depth)
    for shape in shapes:
        for sample in one_at(part, shape):
            yield sample.under(twice=True)


def _batches(part: Sweep, accepts: Accepts, depth: str) -> Iterator[tuple[Shape, int]]:
    """Pairs of a shape and a smaller number of rows that the kernel takes at the same other sizes."""
    space, shapes = sweep.planned(part, accepts, depth)
    whole = accepts.in_whole_blocks
    if accepts.shapes:
        tallest = {shape[1:]: shape for shape in sorted(shapes)}
        large = list(tallest.values()) if accepts.batch_invariant else list(tallest.values())[:1]
    elif accepts.batch_invariant:
        large = [whole.fit(*shape) for shape in (*space.landmarks, *_some_shapes(part, accepts, depth))]
    else:
        large = [whole.fit(*(shapes[0] if depth == BRIEF else space.batch))]
    counts = _REQUIRED_BATCHES if accepts.batch_invariant else _BATCHES
    given = [shape[0] or 1 for shape in accepts.shapes or ()]
    for shape in large:
        step = 1 if accepts.shapes else whole.multiples(len(shape))[0]
        for rows in sorted({round_up(rows, step) for rows in (*counts, *given)}):
            if rows < shape[0] and accepts.nearest((rows, *shape[1:])) == (rows, *shape[1:]):
                yield shape, rows

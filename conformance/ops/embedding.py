"""FP8 embedding bags, bit for bit."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, product

import numpy as np
from hypothesis import strategies as st

from conformance.core.formats import FP32, Format, hfp8
from conformance.engine.check import Check
from conformance.engine.comparison import Comparison, Outputs, Terms, exactly
from conformance.engine.harness import Call
from conformance.engine.parts import Inputs
from conformance.engine.returned import Returned
from conformance.engine.samples import Operand, Sample, seeded
from conformance.reference.hfp8 import embedding_bags, embedding_output
from conformance.reference.rounding import values_of

# (exponent bits, bias): sums of these stay inside fp16's range.
_FORMATS = ((4, 7), (5, 24), (3, 3))
_ROWS = 67
# Whether each has weights, and whether it takes the mean.
_POOLINGS = {"sum": (False, False), "mean": (False, True), "weighted sum": (True, False), "weighted mean": (True, True)}


class BagInputs(Inputs):
    @staticmethod
    def _sample(width: int, lengths: list[int], pooling: str, fmt: tuple[int, int], seed: int = 0) -> Sample:
        rng = seeded("embedding", width, lengths, seed)
        operands = {
            "table": Operand(rng.permutation(_ROWS * width).astype(np.uint8).reshape(_ROWS, width), None),
            "indices": Operand(rng.integers(0, _ROWS, sum(lengths), np.int32), None),
            "offsets": Operand(np.cumsum([0, *lengths], dtype=np.int32), None),
        }
        weighted, mean = _POOLINGS[pooling]
        if weighted:
            operands["weights"] = Operand.of(rng.standard_normal(sum(lengths)), FP32)
        scalars = {"mean": mean, "exponent_bits": fmt[0], "bias": fmt[1]}
        return Sample(f"{pooling} of width {width}", operands, scalars)

    def fixed(self, depth: str) -> Iterator[Sample]:
        for (width, pooling), fmt in zip(product((1, 4, 7, 33, 64, 516), _POOLINGS), cycle(_FORMATS)):
            yield self._sample(width, [0, 1, 2, 3, 0, 7, 19, 0], pooling, fmt)

    def generated(self) -> st.SearchStrategy[Sample]:
        lengths = st.lists(st.integers(0, 12), min_size=1, max_size=6).map(lambda each: [*each, 1])
        choices = st.sampled_from(list(_POOLINGS)), st.sampled_from(_FORMATS)
        return st.builds(self._sample, st.integers(1, 140), lengths, *choices, st.integers(0, 2**16))


@dataclass(kw_only=True)
class EmbeddingBagCheck(Check):
    """`fn(table, indices, offsets, *, weights=None, mean, exponent_bits, bias)` must return one row per bag."""

    kind = "embedding-bag"

    out: Format

    @property
    def inputs(self) -> BagInputs:
        return BagInputs()

    def call(self, sample: Sample, terms: Terms) -> Call:
        args = dict(sample.operands)
        weights = {"weights": args.pop("weights")} if "weights" in args else {}
        return Call(args, {**sample.scalars, **weights})

    def returns(self, sample: Sample) -> list[Returned]:
        return [Returned("pooled rows", self.out, (sample["offsets"].shape[0] - 1, sample["table"].shape[1]))]

    def compare(self, sample: Sample, outputs: Outputs, terms: Terms) -> Iterator[Comparison]:
        table = values_of(sample["table"].bits, hfp8(int(sample.scalars["exponent_bits"]), int(sample.scalars["bias"])))
        weights = sample["weights"].values if "weights" in sample.operands else None
        pooled = embedding_bags(
            table, sample["indices"].bits, sample["offsets"].bits, weights, bool(sample.scalars["mean"])
        )
        yield exactly("values", Operand(outputs[0], self.out), Operand(embedding_output(pooled, self.out), self.out))

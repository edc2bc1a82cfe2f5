"""A GEMM that the user has already run, on their own tensors."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.cases.samples import Operand, Sample
from conformance.checks.base import Observation, Outputs
from conformance.checks.gemm import GemmCheck
from conformance.checks.statistics import suspects
from conformance.formats import FP64, Format
from conformance.reference.gemm import Gemm


@dataclass(kw_only=True)
class GivenGemmCheck(GemmCheck):
    """The addend and the scales are stored as float64, expanded as in `Gemm`."""

    kind = "gemm"
    keyword_operands = ("c", "scale_a", "scale_b")

    a: Format
    b: Format
    scale_block: int

    @staticmethod
    def sample_of(gemm: Gemm) -> Sample:
        operands = {"a": Operand.of(gemm.a, gemm.a_format), "b": Operand.of(gemm.b, gemm.b_format)}
        extras: Mapping[str, Any] = {"c": gemm.addend, "scale_a": gemm.scale_a, "scale_b": gemm.scale_b}
        operands |= {name: Operand.of(values, FP64) for name, values in extras.items() if values is not None}
        scalars = {"alpha": gemm.alpha, "beta": gemm.beta, "scale_result": gemm.scale_result}
        return Sample("the given tensors", operands, scalars, "given")

    def directed(self, depth: str) -> Iterable[Sample]:
        return ()

    def parts(self, observation: Observation) -> Iterator[tuple[Sample, Outputs]]:
        gemm, (output,), miss = self.gemm(observation.sample), observation.outputs, observation.misses[0]
        one_output = np.array(miss.plainest_miss(miss.wrong))[:, None]
        for rows, cols in (one_output, suspects(gemm, miss.got.values)):
            if len(rows) * len(cols) < output.size:
                part = replace(self.sample_of(gemm.select(rows, cols)), name="part of the given tensors")
                yield part, [output[rows][:, cols]]

    def gemm(self, sample: Sample) -> Gemm:
        values, scalars = {name: operand.values for name, operand in sample.operands.items()}, sample.scalars
        return Gemm(
            values["a"],
            values["b"],
            self.a,
            self.b,
            self.out,
            scalars["alpha"],
            scalars["beta"],
            values.get("c"),
            values.get("scale_a"),
            values.get("scale_b"),
            self.scale_block,
            scalars["scale_result"],
        )

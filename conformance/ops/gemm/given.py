"""A GEMM that the user has already run, on their own tensors."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.engine.check import Options
from conformance.engine.comparison import Observation, Outputs
from conformance.engine.samples import Data, Operand, Sample
from conformance.formats import FP64, Format, stored_format
from conformance.ops.gemm.check import GemmCheck
from conformance.ops.gemm.statistics import suspects
from conformance.reference.gemm import Gemm
from conformance.scaling import BLOCK_1X128, MX, ROW, Scaling
from conformance.tensorcore.allowance import Allowance


@dataclass(kw_only=True)
class GivenGemmCheck(GemmCheck):
    """The addend and the scales are stored as float64, expanded as in `Gemm`."""

    kind = "gemm"
    keyword_operands = ("c", "scale_a", "scale_b")

    a: Format
    b: Format
    scaling: Scaling

    def options(self) -> dict[str, Any]:
        return {
            "a": self.a.name,
            "b": self.b.name,
            "out": self.out.name,
            "allowance": self.allowance.options(),
            "scaling": self.scaling.options(),
        }

    @classmethod
    def from_options(cls, options: Options) -> "GivenGemmCheck":
        return cls(
            a=stored_format(options["a"]),
            b=stored_format(options["b"]),
            out=stored_format(options["out"]),
            allowance=Allowance.from_options(options["allowance"]),
            scaling=Scaling.from_options(options["scaling"]),
        )

    @classmethod
    def from_version_1(cls, kind: str, options: Options) -> "GivenGemmCheck":
        scaling = {each.length: each for each in (ROW, BLOCK_1X128, MX)}[options["scale_block"]]
        return cls.from_options({**options, "scaling": scaling.options()})

    @staticmethod
    def sample_of(gemm: Gemm) -> Sample:
        operands = {"a": Operand.of(gemm.a, gemm.a_format), "b": Operand.of(gemm.b, gemm.b_format)}
        extras: Mapping[str, Any] = {"c": gemm.addend, "scale_a": gemm.scale_a, "scale_b": gemm.scale_b}
        operands |= {name: Operand.of(values, FP64) for name, values in extras.items() if values is not None}
        scalars = {"alpha": gemm.alpha, "beta": gemm.beta, "scale_result": gemm.scale_result}
        return Sample("the given tensors", operands, scalars, Data.GIVEN)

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
            self.scaling,
            scalars["scale_result"],
        )

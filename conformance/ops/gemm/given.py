"""A GEMM that the user has already run, on their own tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance.core.formats import FP64, Format, stored_format
from conformance.core.scaling import BLOCK_1X128, MX, ROW, Scaling
from conformance.engine.check import Options
from conformance.engine.comparison import Observation, Outputs
from conformance.engine.samples import Data, Operand, Sample
from conformance.ops.gemm.check import GemmCheck
from conformance.ops.gemm.judge.large_results import fits_in_memory
from conformance.ops.gemm.judge.regions import Facts
from conformance.ops.gemm.judge.statistics import suspects
from conformance.reference.gemm import CodedGemm, Gemm, crossing
from conformance.tensorcore.allowance import Allowance


@dataclass(kw_only=True)
class GivenGemmCheck(GemmCheck):
    """The addend and the scales are expanded as in `Gemm`. All are stored as float64, but for a large addend."""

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
    def sample_of(coded: CodedGemm, name: str) -> Sample:
        gemm = coded.codes
        operands = {"a": Operand(gemm.a, gemm.a_format), "b": Operand(gemm.b, gemm.b_format)}
        if gemm.addend is not None:
            operands["c"] = Operand(gemm.addend, coded.addend_format)
            if fits_in_memory(*gemm.shape, gemm.k):
                operands["c"] = Operand.of(operands["c"].values, FP64)
        if gemm.scale_a is not None and gemm.scale_b is not None:
            operands |= {"scale_a": Operand.of(gemm.scale_a, FP64), "scale_b": Operand.of(gemm.scale_b, FP64)}
        scalars = {"alpha": gemm.alpha, "beta": gemm.beta, "scale_result": gemm.scale_result}
        return Sample(name, operands, scalars, Data.GIVEN)

    def directed(self, depth: str) -> Iterable[Sample]:
        return ()

    def parts(self, observation: Observation) -> Iterator[tuple[Sample, Outputs]]:
        coded, (output,), miss = self.coded(observation.sample), observation.outputs, observation.misses[0]
        assert isinstance(miss.facts, Facts)
        one_output = tuple(np.array(miss.plainest_miss(miss.wrong))[:, None])
        everything = tuple(map(np.arange, miss.wrong.shape))
        for index in (one_output, suspects(miss.facts.gemm, miss.got.values), everything):
            rows, cols = miss.in_whole(index)
            if len(rows) * len(cols) < output.size:
                part = self.sample_of(
                    replace(coded, codes=coded.codes.select(rows, cols)), f"part of {observation.sample.name}"
                )
                yield part, [crossing(output, rows, cols)]

    def coded(self, sample: Sample) -> CodedGemm:
        scalars, addend = sample.scalars, sample.operands.get("c")
        scales = [sample[name].values if name in sample.operands else None for name in ("scale_a", "scale_b")]
        codes = Gemm(
            sample["a"].bits,
            sample["b"].bits,
            self.a,
            self.b,
            self.out,
            scalars["alpha"],
            scalars["beta"],
            addend.bits if addend else None,
            scales[0],
            scales[1],
            self.scaling,
            scalars["scale_result"],
        )
        return CodedGemm(codes, addend.fmt if addend and addend.fmt else FP64)

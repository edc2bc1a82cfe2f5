"""The ways in which a matmul may sum less precisely than in float32, and the keywords that allow them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NarrowSum:
    """`behaviour` says what a kernel does. `flag` is the keyword that allows it, if there is one."""

    behaviour: str
    flag: str = ""

    @property
    def keyword(self) -> str:
        return self.flag and f"{self.flag}=True"


NO_PROMOTION = NarrowSum("never moves its sum to float32, as with fast accumulation", "fast_accum")
NARROW_PARTIALS = NarrowSum("keeps split-K partial sums in the output type", "reduced_reduction")
FP16_SUM = NarrowSum("accumulates in fp16", "fp16_accumulation")
BF16_SUM = NarrowSum("accumulates in bf16")

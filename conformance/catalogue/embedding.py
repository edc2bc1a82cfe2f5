"""FP8 embedding bags."""

from collections.abc import Iterator
from itertools import product

from conformance.catalogue.terms import Case, Region, case_id
from conformance.core.formats import GEMM_FLOATS

REGIONS: tuple[Region, ...] = ()


def cases() -> Iterator[Case]:
    for kernel, out in product(("reference", "autovec"), GEMM_FLOATS):
        yield Case(case_id("embedding-bag", kernel, out), {"kernel": kernel, "out": out}, ("fbgemm", "cpu"))

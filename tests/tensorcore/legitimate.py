"""Seeded GEMMs computed by a plan that their flags allow. None may be flagged.

benchmarks/false_alarms.py runs many more of these than the tests do.
"""

from dataclasses import replace

import numpy as np

import conformance as cf
from conformance.engine.samples import Data
from conformance.ops.gemm.judge.compare import judge
from conformance.ops.gemm.judge.result import Result
from conformance.reference.rounding import encode
from conformance.skus.loading import shipped_registry
from conformance.tensorcore.plans import LEFTOVERS, PARTIALS, SPLITS, compute
from tests.helpers import check_of
from tests.tensorcore.data_kinds import KINDS


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw_check(rng):
    sku = pick(rng, list(shipped_registry().file.skus))
    if rng.random() < 0.5:
        flags = {
            "reduced_reduction": pick(rng, [True, False, (False, False)]),
            "fp16_accumulation": rng.random() < 0.25,
            "tf32": rng.random() < 0.5,
        }
        return check_of(cf.check_addmm, dtype=pick(rng, ["bf16", "fp16", "fp32"]), sku=sku, **flags)
    a, b, out = (pick(rng, ["e4m3", "e5m2"] + ["bf16", "bf16", "fp16", "fp32", "fp32"] * wide) for wide in (0, 0, 1))
    scaling = pick(rng, ["tensor", "row", "1x128", "128x128", "mx"])
    options = {"scaling": scaling, "fast_accum": rng.random() < 0.5, "bias": rng.random() < 0.3, "ragged": False}
    return check_of(cf.check_scaled_mm, a_dtype=a, b_dtype=b, out_dtype=out, sku=sku, **options)


def draw_plan(rng, allowance, k):
    """Any allowed chain, split in any way: not only the few plans that the verdicts model."""
    plan = pick(rng, list(allowance.chains()))
    splits = int(rng.integers(1, allowance.max_splits + 1)) if rng.random() < 0.6 else 1
    return replace(
        plan,
        splits=splits,
        split=pick(rng, SPLITS),
        tile=pick(rng, [32, 64, 128, max(-(-k // splits), 1)]),
        partials=pick(rng, PARTIALS[:2] if allowance.sums_in_float32 else PARTIALS),
        promotion=pick(rng, [plan.promotion, plan.promotion, 64, 128]) if plan.arithmetic else None,
        leftover=pick(rng, LEFTOVERS),
        tf32=plan.tf32 and pick(rng, ["truncate", "nearest"]),
    )


def directed_sample(rng, check, k, seed):
    fill = pick(rng, ["normal", "normal", "uniform", "uniform", "sparse", "subnormal", "wide", "absorbed", "dense"])
    fill = "sparse" if fill == "dense" and not check.inputs.builder.has_dense_probe else fill
    shape = (64, 64, k) if rng.random() < 0.6 else (int(rng.integers(1, 70)), int(rng.integers(1, 70)), k)
    scalars = {"scalars": pick(rng, [(1.0, 0.0), (1.0, 1.0), (2.0, -3.0)])} if check.spec.signature == "addmm" else {}
    return check.inputs.builder.sample(fill, shape, seed=seed, **scalars)


def users_sample(rng, check, k, seed):
    """One of the fourteen kinds of data, beside the check's own addend and scales."""
    m, n = (int(np.exp2(rng.uniform(0, 7.7))) for _ in range(2))
    scalars = {"scalars": pick(rng, [(1.0, 0.0), (1.0, 1.0), (0.3, -1.7)])} if check.spec.signature == "addmm" else {}
    sample, kind = check.inputs.builder.sample("normal", (m, n, k), seed=seed, **scalars), pick(rng, KINDS)
    values = kind(rng, *sample.shape)
    a, b = (
        sample[name].with_bits(encode(each, sample[name].fmt, "saturate"))
        for name, each in zip("ab", values, strict=True)
    )
    return replace(sample.with_operands(a=a, b=b), name=f"{kind.__name__} {sample.shape}", data=Data.GIVEN)


def alarms(seed, draw_sample=directed_sample):
    """What was flagged for this seed, and the layers that applied."""
    rng = np.random.default_rng(seed)
    check = draw_check(rng)
    sample = draw_sample(rng, check, int(np.exp2(rng.uniform(0, 14 if rng.random() < 0.15 else 12))), seed)
    gemm = check.spec.gemm(sample)
    plan, shuffled = draw_plan(rng, check.spec.allowance, gemm.k), rng.random() < 0.5
    with np.errstate(all="ignore"):
        got = encode(compute(gemm.reordered(rng) if shuffled else gemm, plan), gemm.out)
        kinds = dict.fromkeys([sample.data, Data.GIVEN])
        layers = [each for data in kinds for each in judge(Result(gemm, check.spec.allowance, got, data))]
    formats = f"{gemm.a_format.short}->{gemm.out.short}"
    setting = f"seed {seed}: {sample.name} {formats} [{check.spec.allowance.describe()}] {plan}, shuffled: {shuffled}"
    found = [f"{setting}: {each.layer} {each.note} {each.tolerance}" for each in layers if each.wrong.any()]
    return found, {each.layer for each in layers}

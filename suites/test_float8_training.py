"""torchao's float8 training: the dynamic cast and a converted `Linear`; and `Float8Tensor`."""

from conformance.catalogue import Case
from conformance.core import scaling
from conformance.core.formats import E4M3
from conformance.engine.accepts import Accepts
from conformance.ops.gemm.float8_linear import LinearCheck
from conformance.ops.quantize.check import FLOAT8_TENSOR, QuantizeCheck
from conformance.plugin.suite import each_case, run
from conformance.skus import context
from conformance.subjects import torchao_ops


@each_case("float8-cast")
def test_dynamic_cast(case: Case) -> None:
    source, target, axis, power_of_two = (case.params[name] for name in ("source", "target", "axis", "power_of_two"))
    check = QuantizeCheck(source=source, element=target, scaling=scaling.dynamic(axis, power_of_two))
    run(case, check, torchao_ops.dynamic_cast(target, axis, power_of_two))


@each_case("float8-linear")
def test_linear(case: Case, sku: str) -> None:
    params = case.params
    run(
        case,
        LinearCheck.of(context.current().sku(sku), **params),
        torchao_ops.linear(params["recipe"], params["dtypes"], params["emulate"]),
    )


@each_case("float8-tensor")
def test_float8_tensor(case: Case) -> None:
    accepts = Accepts(contiguous_only=True, finite_only=True)
    check = QuantizeCheck(source=case.params["source"], element=E4M3, scaling=FLOAT8_TENSOR, accepts=accepts)
    run(case, check, torchao_ops.float8_tensor())

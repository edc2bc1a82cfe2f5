"""torchao's float8 training: the dynamic cast and a converted `Linear`; and `Float8Tensor`."""

from conformance.cases.accepts import Accepts
from conformance.catalogue import Case
from conformance.checks.dynamic import DynamicCastCheck, RowScaleCheck
from conformance.checks.linear import LinearCheck
from conformance.formats import E4M3
from conformance.plugin.suite import each_case, run
from conformance.subjects import torchao_ops


@each_case("float8-cast")
def test_dynamic_cast(case: Case) -> None:
    params = case.params
    run(
        case,
        DynamicCastCheck(**params),
        torchao_ops.dynamic_cast(params["target"], params["axis"], params["power_of_two"]),
    )


@each_case("float8-linear")
def test_linear(case: Case, sku: str) -> None:
    params = case.params
    run(case, LinearCheck(sku=sku, **params), torchao_ops.linear(params["recipe"], params["dtypes"], params["emulate"]))


@each_case("float8-tensor")
def test_float8_tensor(case: Case) -> None:
    accepts = Accepts(contiguous_only=True, finite_only=True)
    run(case, RowScaleCheck(target=E4M3, accepts=accepts, **case.params), torchao_ops.float8_tensor())

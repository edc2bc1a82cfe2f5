"""The keywords that several public functions share, and the validation of every keyword."""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from typing import Annotated, Any, Literal, ParamSpec, TypedDict, TypeVar, get_args, get_origin, get_type_hints

import torch
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from conformance.core.errors import InputError, one_of, unknown
from conformance.core.formats import Format
from conformance.core.records import Verdict
from conformance.engine import driver
from conformance.engine.accepts import Accepts
from conformance.engine.check import Check
from conformance.engine.harness import Kernel
from conformance.ops.gemm.flags import release_flags
from conformance.skus import context
from conformance.triton_emulator.session import configurations_in_turn

# A dtype is a `torch.dtype`, its name, or a short name such as "e4m3".
DType = torch.dtype | str | Format
Device = torch.device | str | int | None
Block = Sequence[int | None]
Amount = Annotated[float, Field(ge=0)]
Size = Literal["corpus", "grid", "index"]
# A function that has the second of these names, and not the first, takes either.
_OTHER_SPELLINGS = {"kernel": "fn", "sizes": "large"}


class Options(TypedDict, total=False):
    """Every `check_*` function but `check_kernel` also takes these.

    multiple_of: The kernel's sizes are multiples of this. A tuple has one number for each dimension, and fixes the
        rank. For a GEMM it is (M, N, K). Like a block, it may span up to 65,536 along one axis and 2^24 in all.
    shapes: The only shapes to try. None in a shape leaves that size to the check. A tensor may have up to 2^31
        elements.
    ragged: Whether to try partial blocks, and sizes that cuBLAS does not take. By default they are tried, and the
        kernel may refuse them by raising. With True it may not.
    contiguous_only: Leaves out transposed, strided, offset and broadcast views.
    finite_only: Leaves out Inf and NaN inputs.
    allow_empty: False leaves out inputs with no rows, and K = 0.
    out: The kernel gets `out=`, a guarded buffer filled with NaN, or a tuple of them for several outputs.
    deterministic: Requires the same bits from two calls on the same input.
    batch_invariant: Requires that a row's bits do not depend on the other rows or on their number.
    device: Where to run. The default is the device of the pytest run, or else CUDA if there is one.
    depth: "quick", "full" or "exhaustive". The default is the depth of the pytest run, or else "quick".
    large: Any of "corpus", which is the usual inputs, and "grid" and "index", which are the very large ones. The
        default is all three at full depth, and otherwise the first. It may also be spelt `sizes`.
    time_limit: Seconds after which the check stops and says what it left out. By default there is no limit.
    raises: False returns a failing verdict instead of raising `Mismatch`.
    """

    multiple_of: int | Sequence[int]
    shapes: Sequence[Sequence[int | None]] | None
    ragged: bool | None
    contiguous_only: bool
    finite_only: bool
    allow_empty: bool
    out: bool
    deterministic: bool
    batch_invariant: bool
    device: Device
    depth: Literal["quick", "full", "exhaustive"] | None
    large: Sequence[Size] | Size | None
    time_limit: Amount | None
    raises: bool


def accepts_of(options: Mapping[str, Any]) -> Accepts:
    given = {key: value for key, value in options.items() if key in Accepts.__annotations__}
    if isinstance(given.get("multiple_of"), Sequence):
        given["multiple_of"] = tuple(given["multiple_of"])
    if given.get("shapes") is not None:
        given["shapes"] = tuple(map(tuple, given["shapes"]))
    return Accepts(**given)


def run(check: Check, fn: Kernel, options: Mapping[str, Any]) -> Verdict:
    __tracebackhide__ = True
    given = {key: value for key, value in options.items() if key in driver.RunOptions.__annotations__}
    try:
        with configurations_in_turn():
            return driver.run(check, fn, context.current(), driver.RunOptions(**given))
    except KeyboardInterrupt:
        release_flags()
        raise


def require_unused(because: str, **keywords: object) -> None:
    """Refuses any of these keywords that was given a value, since the check would have to ignore it."""
    if used := [name for name, value in keywords.items() if value not in (None, False)]:
        raise InputError(f"{' and '.join(used)} {'does' if len(used) == 1 else 'do'} not apply {because}")


def keyword_types(function: Callable[..., Any]) -> dict[str, Any]:
    """The type of each keyword of a public function, with those of its `**options` spelled out."""
    hints, types = get_type_hints(function, include_extras=True), {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY:
            types[name] = hints[name]
        elif parameter.kind == parameter.VAR_KEYWORD and get_args(hints[name]):
            types |= get_type_hints(get_args(hints[name])[0], include_extras=True)
    return types


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def choices_of(annotation: Any) -> list[str]:
    """The words that a type allows."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return list(dict.fromkeys(word for part in get_args(annotation) for word in choices_of(part)))


def _validated(name: str, value: Any, annotation: Any) -> Any:
    choices = choices_of(annotation)
    try:
        return _adapter(annotation).validate_python(value.lower() if choices and isinstance(value, str) else value)
    except ValidationError as error:
        if choices and isinstance(value, str):
            one_of(name, value, choices)
        problem = error.errors()[0]["msg"].replace("Input should be", "it should be")
        raise InputError(f"{name} cannot be {textwrap.shorten(repr(value), 80)}: {problem}") from None


Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def public(*shared: type) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Holds a function's keywords to their annotations, and adds the documentation of `shared` keywords to its own."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        types, signature = keyword_types(function), inspect.signature(function)
        passes_others_on = not shared and any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values())
        known = {*types, *signature.parameters}
        spellings = {other: name for other, name in _OTHER_SPELLINGS.items() if name in known and other not in known}

        @wraps(function)
        def validating(*args: Any, **keywords: Any) -> Result:
            __tracebackhide__ = True
            for other, name in spellings.items():
                if other in keywords and name in keywords:
                    raise InputError(f"{function.__name__}: {other} and {name} mean the same; give only one")
                if other in keywords:
                    keywords[name] = keywords.pop(other)
            for name, value in keywords.items():
                if name in types:
                    keywords[name] = _validated(name, value, types[name])
                elif name not in signature.parameters and not passes_others_on:
                    raise InputError(f"{function.__name__}: {unknown('keyword', name, types)}")
            return function(*args, **keywords)

        validating.__doc__ = "\n\n".join(inspect.getdoc(each) or "" for each in (function, *shared))
        return validating

    return decorate

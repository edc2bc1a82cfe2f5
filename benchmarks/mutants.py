"""Changes the code that decides a verdict, one place at a time, and lists the changes that its tests do not notice.

Usage: mutants.py [FILE[:LINE,LINE] ...]. Needs: pip install cosmic-ray, which makes the changes. Each place gets one,
chosen at random. The tests run in a fork of this process, which saves importing torch each time. No file is edited.
"""

import os
import random
import signal
import sys
from collections import defaultdict
from importlib.machinery import SourceFileLoader
from multiprocessing import get_context
from pathlib import Path

os.environ["NUMBA_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import hypothesis.strategies  # noqa: F401
import numba  # noqa: F401
import pytest
import torch  # noqa: F401
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.plugins import get_operator, operator_names

ROOT = Path(__file__).resolve().parents[1]
OF_PRODUCTS = ["tests/ops/gemm/test_excuses.py", "tests/ops/gemm/test_statistics.py"]
OF_ANY_KERNEL = [
    "-m",
    "not integration",
    *(f"tests/ops/derived/test_{name}.py" for name in ("rules", "principles", "derived_strictness")),
]
DERIVED = [
    path for folder in ("judge", "noise") for path in (ROOT / "conformance/ops/derived" / folder).glob("[a-z]*.py")
]
TESTS = {
    **{str(path.relative_to(ROOT / "conformance")): OF_ANY_KERNEL for path in sorted(DERIVED)},
    "ops/gemm/judge/excuses.py": OF_PRODUCTS,
    "ops/gemm/judge/statistics.py": OF_PRODUCTS,
    "ops/gemm/judge/envelope.py": OF_PRODUCTS,
    "tensorcore/overflow.py": OF_PRODUCTS,
    "ops/quantize/rules/float_scale_bounds.py": ["tests/ops/quantize/test_rule.py"],
    "catalogue/cast.py": [
        "tests/ops/test_regions.py",
        "tests/released/test_promises.py::test_case_ids_are_never_dropped",
    ],
}
# A mutant that takes this long has made a loop endless, which counts as noticed.
SECONDS = 60
# `is` for `==` and a bitwise operator on floats change nothing, or fail at once.
DULL = ("_Is", "Shift", "_BitXor", "_BitAnd", "_BitOr", "_Mod", "_Pow", "_FloorDiv", "Decorator", "Variable")


def mutants_of(name, lines):
    source, places = (ROOT / "conformance" / name).read_text(), defaultdict(list)
    nodes = list(ast_nodes(get_ast(source)))
    for kind in sorted(operator_names()):
        if any(word in kind for word in DULL) and not kind.endswith(("BitOr_BitAnd", "BitAnd_BitOr")):
            continue
        operator = get_operator(kind)()
        for occurrence, (start, _) in enumerate(at for node in nodes for at in operator.mutation_positions(node)):
            places[start].append((operator, occurrence))
    for (line, column), choices in sorted(places.items()):
        if not lines or line in lines:
            operator, occurrence = random.Random(line * 1000 + column).choice(choices)
            yield name, line, mutate_code(source, operator, occurrence)


def tests_pass(mutant):
    name, _, source = mutant
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    path, original = str(ROOT / "conformance" / name), SourceFileLoader.get_code

    def get_code(loader, module):
        return compile(source, path, "exec") if source and loader.path == path else original(loader, module)

    SourceFileLoader.get_code = get_code
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    signal.alarm(SECONDS)
    os._exit(int(pytest.main(["-x", "--tb=no", "-p", "no:cacheprovider", *TESTS[name]])))


if __name__ == "__main__":
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT))
    with get_context("fork").Pool() as pool:
        for name, _, lines in (each.partition(":") for each in sys.argv[1:] or TESTS):
            if not tests_pass((name, 0, None)):
                sys.exit(f"the tests of {name} fail with no change")
            mutants, survivors = list(mutants_of(name, [int(each) for each in lines.split(",") if each])), 0
            for (_, line, source), survived in zip(mutants, pool.imap(tests_pass, mutants), strict=True):
                survivors += survived
                if survived:
                    print(f"{name}:{line}: {source.splitlines()[line - 1].strip()}", flush=True)
            print(f"{name}: the tests notice {len(mutants) - survivors} of {len(mutants)}\n", flush=True)

import pytest

from conformance import catalogue
from conformance.core.errors import InputError
from conformance.skus.expectations import claims_for
from conformance.skus.loading import load_registry, shipped_registry
from conformance.skus.support import why_unsupported
from tests.helpers import gpu, overlay

ENTRY = """\
expected_failures:
  mine:
    reason: Café, a reason.
    link: https://example.com/1
    cases: ["cast/float32/e5m2"]
    when: {skus: [h100], torch: ">=2.10"}
    region: everywhere
    evidence: measured
    witness: {values: ["1.5"]}
    review_by: 2027-01-31
"""
CASE = "cast/float32/e5m2"


def applying(registry, environment, case=CASE):
    return {each.id: each for each in claims_for(registry, environment, case).expectations}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("reason:", "reasn:", 3, "unknown key 'reasn'; did you mean 'reason'?"),
        ("region:", "regoin:", 7, "did you mean 'region'?"),
        ("expected_failures:", "expected_failure:", 1, "did you mean 'expected_failures'?"),
        ("torch:", "troch:", 6, "did you mean 'torch'?"),
        ("[h100]", "[hoper]", 6, "unknown SKU 'hoper'; did you mean 'hopper'?"),
        ("e5m2", "e5m3", 5, "did you mean 'cast/float32/e5m2'?"),
        ("cast/float32/e5m2", "casts/*", 5, "unknown operation 'casts'; did you mean 'cast'?"),
        ("everywhere", "everywere", 7, "did you mean 'everywhere'?"),
        ("measured", "mesured", 8, "did you mean 'measured'?"),
        ('">=2.10"', "2.10", 6, 'the unquoted 2.10 as 2.1, not as text; write "2.10"'),
        (">=2.10", "=>2.10", 6, "'=>2.10' is not a range"),
        ("2027-01-31", "2027-02-31", 10, "not a date; write YYYY-MM-DD"),
        ("2027-01-31", "01/02/2027", 10, "not a date"),
        ('"1.5"', '"one"', 9, "not a number"),
        ("    link:", "    reason: again\n    link:", 4, "duplicate key 'reason', first on line 3"),
        ("    region: everywhere\n", "", 2, "needs the key 'region'"),
        ("    region", "\tregion", 7, "not valid YAML"),
        ("[h100]", "!!python/object/apply:os.getcwd x", 6, "not valid YAML"),
        (ENTRY, "- a\n- b\n", 1, "is a mapping"),
        (ENTRY, "schema_version: 2\n", 1, "newer than this release"),
        (ENTRY, 'schema_version: "1"\n', 1, "write 1 without quotes"),
        (ENTRY, "skus:\n  hoper: {max_splits: 8}\n", 2, "did you mean 'hopper'?"),
        (ENTRY, "skus:\n  mine:\n    capabilities: [9.0]\n", 3, 'write "9.0"'),
        (ENTRY, 'skus:\n  mine:\n    capabilities: ["9.0"]\n', 3, "already belongs to SKU 'hopper'"),
        (ENTRY, "skus:\n  ada:\n    features: {mxfp8_gem: true}\n", 3, "did you mean 'mxfp8_gemm'?"),
        (ENTRY, "skus:\n  ada:\n    features: {mxfp8_gemm: prob}\n", 3, "did you mean 'probe'?"),
        (ENTRY, "skus:\n  ada:\n    features:\n      mxfp8_gemm: {cdua: '>=13'}\n", 4, "did you mean 'cuda'?"),
        (ENTRY, "skus:\n  ada:\n    arithmetic: {fp8: ada-fp9}\n", 3, "did you mean 'ada-fp8'?"),
        (ENTRY, "audit_policy:\n  severity: {stael: error}\n", 2, "did you mean 'stale'?"),
        (ENTRY, "expected_failures:\n  torch-float64-round-twice: null\n", 2, "'torch-float64-rounds-twice'?"),
        (ENTRY, "overrides:\n  x: {cases: addmm/*}\n", 2, "either `factor`, or `atol`"),
        (ENTRY, "skus: {cpu: null}\n", None, "cannot be removed"),
    ],
)
def test_a_mistake_is_one_message_with_its_line(cli, tmp_path, old, new, line, message):
    assert old in ENTRY
    (tmp_path / "mine.yaml").write_text(ENTRY.replace(old, new))
    status, _, error = cli("audit", "--skus", tmp_path / "mine.yaml")
    assert status == 2 and error.count("\n") == 1 and message in error
    assert line is None or error.startswith(f"error: {tmp_path}/mine.yaml:{line}: ")


@pytest.mark.parametrize(
    "saved",
    [
        ENTRY.encode("utf-8-sig"),
        ENTRY.encode("utf-16"),
        ENTRY.replace("\n", "\r\n").encode(),
        ENTRY.replace("\n", "  \n").rstrip().encode(),
        f"---\n{ENTRY}overrides:\n".encode(),
        ENTRY.replace("2027-01-31", '"2027-01-31"').replace('["cast/float32/e5m2"]', CASE).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, saved):
    (tmp_path / "saved.yaml").write_bytes(saved)
    assert load_registry([tmp_path / "saved.yaml"]).file == overlay(tmp_path, ENTRY).file


@pytest.mark.parametrize("name", ["H100", "Hopper", "h-100"])
def test_a_sku_may_be_spelt_in_any_case_or_by_an_alias(tmp_path, name):
    registry = overlay(tmp_path, ENTRY.replace("h100", name) + f"skus:\n  {name}: {{max_splits: 7}}\n")
    assert "mine" in applying(registry, gpu("hopper")) and registry.sku("hopper").max_splits == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 300_000, "at most 256 KiB"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12)),
            "aliases are expanded",
        ),
        ("a: &a [*a]", "alias contains itself"),
        ("a: " + "[" * 5000, "nested more than 32 deep"),
    ],
    ids=["size", "aliases", "cycle", "depth"],
)
def test_limits(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        overlay(tmp_path, text)


def test_an_overlay_edits_one_key_or_removes_an_entry(tmp_path):
    text = "expected_failures:\n  torch-float64-rounds-twice: null\n  torch-e8m0-lowest-binade: {reason: Mine.}\n"
    entries = overlay(tmp_path, text).file.expected_failures
    assert "torch-float64-rounds-twice" not in entries
    assert (entries["torch-e8m0-lowest-binade"].reason, entries["torch-e8m0-lowest-binade"].evidence) == (
        "Mine.",
        "measured",
    )


@pytest.mark.parametrize(
    ("when", "inside", "outside"),
    [
        ('gpu_name: "* H20"', {"name": "NVIDIA H20"}, {"name": "NVIDIA H200"}),
        ('sm_count: "<68"', {"sm_count": 14}, {}),
        ("sm_count: 114", {"sm_count": 114}, {}),
        ('capability: ">=10.0"', {"sku": "thor"}, {}),
        ('torch: "2.10"', {"torch": "2.10.0+cu128"}, {"torch": "2.1.0"}),
        ('torch: ">=2.13"', {"torch": "2.13.0a0+git12ab"}, {"torch": "2.9.1"}),
        ('cuda: "==13.2.*"', {"cuda": "13.2"}, {}),
        ('driver: "<580.65"', {"driver": "580.00"}, {"driver": "580.126.09"}),
        ('fbgemm: ">=1"', {"fbgemm": "1.8.0"}, {}),
        ("skus: [unknown]", {"sku": "unknown"}, {}),
        ("gpu: true", {"sku": "unknown"}, {"sku": "cpu"}),
        ("gpu: false", {"sku": "cpu"}, {}),
    ],
)
def test_narrowing(tmp_path, when, inside, outside):
    registry = overlay(tmp_path, ENTRY.replace('skus: [h100], torch: ">=2.10"', when))
    assert "mine" in applying(registry, gpu(**inside)) and "mine" not in applying(registry, gpu(**outside))


def test_only_a_measured_entry_on_a_final_release_is_strict(tmp_path):
    registry = overlay(tmp_path, ENTRY)
    assert applying(registry, gpu())["mine"].strict
    for build in ("2.13.0a0+b558c986e8.nv25.11", "2.14.0.dev20261001+cu130"):
        assert not applying(registry, gpu(torch=build))["mine"].strict
    assert not applying(overlay(tmp_path, ENTRY + "    measured_on: cpu\n"), gpu())["mine"].strict
    assert not applying(registry, gpu(origin="emulated"))


@pytest.mark.parametrize("sku", shipped_registry().gpu_skus)
def test_upstream_s_addmm_xfail_is_for_datacenter_blackwell_and_thor(sku):
    found = applying(shipped_registry(), gpu(sku), "addmm-upstream/bfloat16/cublaslt/10000")
    assert [each.strict for each in found.values()] == [False] * (sku in ("blackwell-datacenter", "thor"))
    assert not applying(shipped_registry(), gpu(sku), "addmm-upstream/bfloat16/blas/slab-of-10000")


def test_support():
    def why(environment, feature, trial=None):
        return why_unsupported(shipped_registry(), environment, [feature], trial)

    assert why(gpu(), "fp8_block_gemm") is None
    assert why(gpu(cuda="12.8"), "fp8_block_gemm") == "needs fp8_block_gemm: it takes cuda >=12.9, and this is 12.8"
    assert why(gpu(), "mxfp8_gemm") == "needs mxfp8_gemm: SKU hopper does not have it"
    assert why(gpu("unknown"), "mxfp8_gemm", lambda name: "refused") == "needs mxfp8_gemm: refused"
    assert why(gpu("unknown"), "mxfp8_gemm", lambda name: None) is None
    with pytest.raises(InputError, match="did you mean 'mxfp8_gemm'"):
        why(gpu(), "mxfp8")


def test_an_unknown_gpu_has_the_loosest_arithmetic_known():
    registry = shipped_registry()
    for kind, loosest in registry.sku("unknown").arithmetic.items():
        for adder in filter(None, (registry.sku(sku).arithmetic.get(kind) for sku in registry.gpu_skus)):
            keys = ("block_length", "alignment_bits", "result_bits")
            assert all(getattr(loosest, key) <= getattr(adder, key) for key in keys)


def test_patterns():
    assert catalogue.matches(["user/t[*]"], "user/T[a-1]") and not catalogue.matches(["user/t[ab]"], "user/ta")
    assert catalogue.matches(["*a*ab"], "aab") and not catalogue.matches(["*a" * 40 + "b"], "a" * 200)

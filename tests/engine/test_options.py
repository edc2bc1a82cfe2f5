"""A check is defined by its options, and not by how the code or the registry happen to be worded."""

import json

import pytest

import conformance as cf
from conformance.engine.check import check_from, options_of
from conformance.engine.random_search import seed_of
from tests.helpers import ROOT, check_of, overlay, running

WITNESSES = sorted((ROOT / "tests" / "released").glob("*/witnesses/*.npz"))


@pytest.mark.parametrize("path", WITNESSES, ids=lambda path: path.stem)
def test_options_are_plain_data_that_rebuild_the_check(path):
    check = cf.Witness.load(path)._check
    assert check_from(check.kind, json.loads(json.dumps(options_of(check)))) == check


@pytest.mark.parametrize(("edit", "same"), [("evidence: reworded", True), ("alignment_bits: 24", False)])
def test_the_seed_follows_the_arithmetic_but_not_its_wording(tmp_path, edit, same):
    before = seed_of(check_of(cf.check_addmm, sku="h100"))
    with running("user/mine", overlay(tmp_path, f"arithmetic: {{hopper-16bit: {{{edit}}}}}")):
        assert (seed_of(check_of(cf.check_addmm, sku="h100")) == before) == same

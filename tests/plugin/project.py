"""A user's project in a folder, run by a pytest of its own."""

import json
from pathlib import Path

from conformance.reporting.shards import read_runs
from tests.helpers import python

HEAD = """
import os, unittest, pytest, torch, conformance as cf
a = torch.ones(32, 32).bfloat16()
right, wrong = a @ a, a @ a + 50
"""


class Project:
    def __init__(self, folder, cli):
        self.folder, self.cli = Path(folder), cli
        self.write("pytest.ini", "[pytest]\n")

    def write(self, name, text):
        (self.folder / name).write_text(HEAD + text if name.endswith(".py") else text)

    def run(self, *arguments):
        return python("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, cwd=self.folder)

    @property
    def report(self):
        (stored,) = read_runs([self.folder / "reports"])
        return stored.report

    @property
    def records(self):
        return {each.id.removeprefix("user/test_it/"): each for each in self.report.cases}

    @property
    def outcomes(self):
        return {name: each.outcome for name, each in self.records.items()}

    def audit(self, *arguments):
        """The findings that are not about the shipped registry, as {(kind, subject): row}."""
        out = self.cli("audit", self.folder / "reports", "--today", "2027-01-01", "--json", *arguments)[1]
        rows = [row for row in json.loads(out)["findings"] if not row["file"].endswith("skus.yaml")]
        return {(row["kind"], row["subject"].removeprefix("user/test_it/")): row for row in rows}

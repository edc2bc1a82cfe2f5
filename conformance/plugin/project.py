"""Facts about the user's project: its registry files, its commit and its CI run."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from conformance.core.errors import InputError

# As GitHub Actions, GitLab, Buildkite, CircleCI and Jenkins name them.
_COMMIT_VARIABLES = ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "CIRCLE_SHA1", "GIT_COMMIT")
_RUN_VARIABLES = ("GITHUB_RUN_ID", "CI_PIPELINE_ID", "BUILDKITE_BUILD_ID", "CIRCLE_WORKFLOW_ID", "BUILD_URL")


def ci_run() -> str:
    return next(filter(None, map(os.environ.get, _RUN_VARIABLES)), "")


def commit(folder: Path) -> str:
    if named := next(filter(None, map(os.environ.get, _COMMIT_VARIABLES)), ""):
        return named
    try:
        head = subprocess.run(
            ["git", "rev-parse", "--verify", "-q", "HEAD"], cwd=folder, capture_output=True, text=True
        )
    except OSError:
        return ""
    return head.stdout.strip()


class _SettingReader:
    files: list[Path]

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        parser.addini("sku_files", "", type="paths")

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        self.files = config.getini("sku_files")
        return pytest.ExitCode.OK


def sku_files() -> list[Path]:
    """The `sku_files` that pytest would use in the current folder. None of the project's code is run."""
    reader = _SettingReader()
    ignored = [f"--override-ini={name}=" for name in ("addopts", "required_plugins", "filterwarnings", "pythonpath")]
    with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS=""):
        status = pytest.main(["--noconftest", "--capture=no", "--assert=plain", *ignored], [reader])
    if status != pytest.ExitCode.OK:
        raise InputError("pytest cannot read its configuration in this folder, so the project's sku_files are unknown")
    return reader.files

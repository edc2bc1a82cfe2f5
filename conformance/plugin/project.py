"""Facts about the user's project: its registry files, its commit and its CI run."""

import os
import re
import subprocess
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from conformance.core.errors import InputError
from conformance.core.resources import shipped
from conformance.plugin.messages import report_folder

# As GitHub Actions, GitLab, Buildkite, CircleCI and Jenkins name them.
_COMMIT_VARIABLES = ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "CIRCLE_SHA1", "GIT_COMMIT")
_RUN_VARIABLES = ("GITHUB_RUN_ID", "CI_PIPELINE_ID", "BUILDKITE_BUILD_ID", "CIRCLE_WORKFLOW_ID", "BUILD_URL")
# The name of a job, and a number that grows when it is retried. CircleCI and Jenkins start a new run instead.
_JOB_VARIABLES = ("GITHUB_JOB", "CI_JOB_NAME", "BUILDKITE_STEP_ID")
_ATTEMPT_VARIABLES = ("GITHUB_RUN_ATTEMPT", "CI_JOB_ID", "BUILDKITE_RETRY_COUNT")


def _variable(names: tuple[str, ...]) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _named_commit() -> str:
    """Buildkite may say "HEAD", which would make different commits look alike."""
    named = _variable(_COMMIT_VARIABLES)
    return named if re.fullmatch("[0-9a-fA-F]+", named) else ""


def commit_in_ci() -> str:
    """Empty outside a CI run."""
    return _named_commit() if _variable(_RUN_VARIABLES) else ""


def about_the_run(config: pytest.Config) -> dict[str, Any]:
    """The fields of a report that say what was run, and by which job."""
    root, start, attempt = config.rootpath.resolve(), config.invocation_params.dir, _variable(_ATTEMPT_VARIABLES)
    files = [(start / argument.partition("::")[0]).resolve() for argument in config.args]
    is_ours = root == shipped("suites").resolve()
    return {
        "project": "built-in" if is_ours else _relative(root, report_folder(config).resolve()),
        "paths": sorted({_relative(file, root) for file in files}),
        "selection": _selection(config),
        "commit": _commit(start),
        "ci_run": _variable(_RUN_VARIABLES),
        "job": _variable(_JOB_VARIABLES),
        "attempt": int(attempt) if attempt.isdecimal() else 0,
    }


def _relative(path: Path, start: Path) -> str:
    return Path(os.path.relpath(path, start)).as_posix()


def _selection(config: pytest.Config) -> str:
    """How this run narrowed the tests that its paths hold."""
    options = vars(config.option)
    parts = [argument for argument in config.args if "::" in argument]
    flags = {"-k": "keyword", "--deselect": "deselect", "--ignore": "ignore", "--ignore-glob": "ignore_glob"}
    parts += [f"{flag} {options[key]}" for flag, key in flags.items() if options.get(key)]
    if options["markexpr"].strip() not in ("", "sku"):
        parts.append(f"-m {options['markexpr']}")
    if options.get("lf") or options.get("stepwise"):
        parts.append("the last failures")
    return " ".join(parts)


def _commit(folder: Path) -> str:
    if named := _named_commit():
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

"""Facts about the user's project: its registry files, its commit and its CI run."""

import os
import re
import subprocess
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from conformance.core.errors import InputError
from conformance.core.resources import shipped
from conformance.plugin import ci_systems
from conformance.plugin.messages import report_folder


def commit_in_ci() -> str:
    """Empty outside a CI run."""
    return ci_systems.commit() if ci_systems.run() else ""


def before_collection(config: pytest.Config, options: Namespace) -> dict[str, Any]:
    """The fields of a report that say which project and job this is. A wrong path is left out: no run can cover it."""
    root, start = config.rootpath.resolve(), config.invocation_params.dir
    is_ours = root == shipped("suites").resolve()
    folder = "built-in" if is_ours else _relative(root, report_folder(config, options).resolve())
    return {
        "project": folder if is_ours else _name_of_the_project(root) or folder,
        "root": folder,
        "paths": _paths(config, [each for each in options.file_or_dir if is_a_path_to_tests(config, each)]),
        "asked_for": options.sku_require or options.sku_emulate or options.sku_device or "",
        "commit": ci_systems.commit() or _git(start, "rev-parse", "--verify", "-q", "HEAD"),
        "ci_run": ci_systems.run(),
        "job": ci_systems.job(options.sku_job),
        "attempt": ci_systems.attempt(options.sku_job),
    }


def about_the_run(config: pytest.Config) -> dict[str, Any]:
    """The fields of a report that say what was run, and by which job."""
    options = config.option
    ignored = [*(options.ignore or ()), *(options.ignore_glob or ())]
    chosen = _choices(config)
    return before_collection(config, options) | {
        "paths": _paths(config, config.args),
        "selection": " ".join([*chosen, *(f"--ignore {each}" for each in ignored)]),
        "ignored": [] if chosen else _paths(config, ignored),
    }


def is_a_path_to_tests(config: pytest.Config, argument: str) -> bool:
    path = config.invocation_params.dir / argument.partition("::")[0]
    return path.is_dir() or (path.suffix == ".py" and path.exists())


def _paths(config: pytest.Config, arguments: Sequence[str]) -> list[str]:
    files = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in arguments]
    return sorted({_relative(file, config.rootpath.resolve()) for file in files})


def _relative(path: Path, start: Path) -> str:
    return Path(os.path.relpath(path, start)).as_posix()


def _name_of_the_project(root: Path) -> str:
    """Its repository and its folder in that, or else the name of its package. Empty if it has neither."""
    if remote := _git(root, "remote", "get-url", "origin"):
        return f"{_owner_and_name(remote)}/{_git(root, 'rev-parse', '--show-prefix')}".rstrip("/")
    if repository := ci_systems.repository():
        return f"{_owner_and_name(repository)} in {root.name}"
    settings = root / "pyproject.toml"
    text = settings.read_text(encoding="utf-8-sig", errors="replace") if settings.is_file() else ""
    named = re.search(r"""^name\s*=\s*["']([^"']+)""", text, re.MULTILINE)
    return named[1] if named else ""


def _owner_and_name(url: str) -> str:
    """The same over SSH and HTTPS. It leaves out the host, and any password before it."""
    path = re.sub(r"^(\w+://[^/]*|[^/]*:)", "", url).partition("?")[0]
    return "/".join(path.strip("/").removesuffix(".git").split("/")[-2:])


def _choices(config: pytest.Config) -> list[str]:
    """How this run chose among the tests that it collected."""
    options = vars(config.option)
    parts = [argument for argument in config.args if "::" in argument]
    parts += [f"{flag} {options[key]}" for flag, key in (("-k", "keyword"), ("--deselect", "deselect")) if options[key]]
    if options["markexpr"].strip() not in ("", "sku"):
        parts.append(f"-m {options['markexpr']}")
    if options.get("lf") or options.get("stepwise"):
        parts.append("the last failures")
    return parts


def _git(folder: Path, *arguments: str) -> str:
    try:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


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

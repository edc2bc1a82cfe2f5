"""What GitHub Actions, GitLab, Buildkite, CircleCI and Jenkins say about the job that is running."""

import os
import re
from pathlib import Path

import yaml

_COMMIT = ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "CIRCLE_SHA1", "GIT_COMMIT")
_RUN = ("GITHUB_RUN_ID", "CI_PIPELINE_ID", "BUILDKITE_BUILD_ID", "CIRCLE_WORKFLOW_ID", "BUILD_URL")
_REPOSITORY = ("GITHUB_REPOSITORY", "CI_PROJECT_PATH", "BUILDKITE_REPO", "CIRCLE_REPOSITORY_URL", "GIT_URL")
# Together these name a job. GitLab puts the values of a matrix into the name, and Buildkite into the label.
_JOB = ("GITHUB_JOB", "CI_JOB_NAME", "BUILDKITE_STEP_ID", "BUILDKITE_LABEL", "BUILDKITE_PARALLEL_JOB")
# A number that grows when a job is retried. CircleCI and Jenkins start a new run instead.
_ATTEMPT = ("GITHUB_RUN_ATTEMPT", "CI_JOB_ID")


def _variable(names: tuple[str, ...]) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def run() -> str:
    """Empty outside CI."""
    return _variable(_RUN)


def repository() -> str:
    return _variable(_REPOSITORY)


def commit() -> str:
    """Buildkite may say "HEAD", which would make different commits look alike."""
    named = _variable(_COMMIT)
    return named if re.fullmatch("[0-9a-fA-F]+", named) else ""


def job(own_name: str | None) -> str:
    return " ".join(filter(None, [*map(os.environ.get, _JOB), own_name]))


def attempt(own_name: str | None) -> int:
    """From 1 up, or 0 where a retry cannot be told from the retry of another job."""
    if not own_name and _is_in_a_github_matrix():
        return 0
    if (retries := os.environ.get("BUILDKITE_RETRY_COUNT", "")).isdecimal():
        return int(retries) + 1
    number = _variable(_ATTEMPT)
    return int(number) if number.isdecimal() else 0


def _is_in_a_github_matrix() -> bool:
    """GitHub gives all the jobs of a matrix the same variables. Only the workflow's file shows that there is one."""
    workflow = re.search(r"\.github/workflows/[^@]+", os.environ.get("GITHUB_WORKFLOW_REF", ""))
    if not workflow:
        return False
    try:
        jobs = yaml.safe_load(Path(os.environ["GITHUB_WORKSPACE"], workflow[0]).read_bytes())["jobs"]
        return "matrix" in jobs[os.environ["GITHUB_JOB"]].get("strategy", {})
    except (OSError, KeyError, yaml.YAMLError):
        return True  # it may be, as in a workflow that another one calls

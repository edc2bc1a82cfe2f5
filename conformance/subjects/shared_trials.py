"""Lets the workers of one run share the answers of the trial calls that need a child process."""

import json
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from conformance.subjects import isolation


class SharedTrials:
    """The first worker that needs an answer makes all the trials of the run, with `ask_all`, in one child."""

    def __init__(self, path: Path, ask_all: Callable[[], None]) -> None:
        self._path, self._ask_all, self._lock = path, ask_all, FileLock(f"{path}.lock")

    def answer(self, question: str, ask: Callable[[], str | None]) -> str | None:
        is_first = not self._lock.is_locked
        with self._lock:
            answers: dict[str, str | None] = json.loads(self._path.read_text()) if self._path.exists() else {}
            if question not in answers:
                answers[question] = ask()
                scratch = self._path.with_suffix(".tmp")
                scratch.write_text(json.dumps(answers))
                scratch.replace(self._path)
                if is_first:
                    self._ask_all()
                    isolation.end_the_child()
            return answers[question]

"""Patterns for pytest node ids, indexed so that a test is compared only with the few that could name it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from conformance.catalogue import matches

_SEPARATORS = re.compile(r"[/:\[\]-]")


def names_test(pattern: str, node: str) -> bool:
    """As on pytest's command line, letter case counts, and a file, a class or a function stands for all its tests."""
    return matches((pattern, f"{pattern}::*", f"{pattern}[*"), node, any_case=False)


def _words(text: str) -> set[str]:
    return {word for word in _SEPARATORS.split(text) if word and "*" not in word}


class NodePatterns:
    """A node id holds every whole word of a pattern that names it. So each pattern is filed under its rarest word."""

    def __init__(self, patterns: Iterable[str]) -> None:
        words = {pattern: _words(pattern) for pattern in patterns}
        counts = Counter(word for each in words.values() for word in each)
        self._by_word: dict[str, list[str]] = defaultdict(list)
        for pattern, own in words.items():
            self._by_word[min(own, key=counts.__getitem__, default="")].append(pattern)

    def naming(self, node: str) -> list[str]:
        words = {"", *_SEPARATORS.split(node)} if node else ()
        return [pattern for word in words for pattern in self._by_word.get(word, ()) if names_test(pattern, node)]

"""Every way in which the derived tolerance is wider than the reference's own roundings. docs/method.md derives them.

A new false alarm is first a question about the five principles below, and only then a reason for another rule.
"""

from enum import Enum, auto


class Rule(Enum):
    """Each has two tests: a right kernel that fails without it, and a fault that passes at twice its limit."""

    # P1. The reference passes.
    UNDERFLOW = auto()
    # P2. A discontinuity has two outcomes.
    OUTCOMES = auto()
    MANY_OUTCOMES = auto()
    CHOICES = auto()
    # P3. A kernel may store, in its own type, what enters or leaves a matmul, and its results.
    MATMULS = auto()
    RESULTS = auto()
    # P4. An operation is as good as its usual implementation.
    NUMBERS = auto()
    FUNCTIONS = auto()
    ROWS = auto()
    TRUNCATION = auto()
    BACKWARD_ROUTES = auto()
    # P5. The result under test never moves its own limit.
    PEAK = auto()
    SPREAD = auto()
    GAIN = auto()

    @property
    def limit(self) -> float:
        return LIMITS[self]


LIMITS = {
    # A value may be off by this many times the smallest that its type holds. In bf16 and float32 that is the smallest
    # normal number, since GPUs flush the others.
    Rule.UNDERFLOW: 1.0,
    # The runs that look for other outcomes have this many times the errors. A step that a right kernel could take
    # the other way then goes that way in about every third run.
    Rule.OUTCOMES: 8.0,
    # Where many such steps add up, the squared error may be this many times the largest that a run with twice the
    # usual errors had. It grows in proportion to those errors, and the spread allows 2.5 times the usual ones.
    Rule.MANY_OUTCOMES: 1.25,
    # A choice is right if it would be with each score moved by this many times its own error.
    Rule.CHOICES: 6.0,
    # These values have this many times the error of one rounding to the kernel's type.
    Rule.MATMULS: 1.0,
    Rule.RESULTS: 1.0,
    # A Python number has this many times the error that rounding it to its tensor's type gives.
    Rule.NUMBERS: 1.0,
    # A function that is built from exp and log has the absolute error of this many float32 roundings of 1.
    Rule.FUNCTIONS: 1.0,
    # An output that mixes a row has the error of this many float32 roundings of the row's typical value.
    Rule.ROWS: 1.0,
    # The tensor core's truncation is measured on a few rows, so a kernel's may be this many times as large.
    Rule.TRUNCATION: 1.25,
    # The two sides of a difference in a backward pass have this many times their errors, independently.
    Rule.BACKWARD_ROUTES: 1.0,
    # Each output may be off by this many sigmas. Sigma rests on 16 runs, and the largest of n errors grows like ln n.
    Rule.PEAK: 14.0,
    # The errors of a group of outputs may be this many times the runs', since a kernel rounds at a few more places.
    Rule.SPREAD: 2.5,
    # The error that all outputs share may be this many times the runs', of which there are only eight.
    Rule.GAIN: 10.0,
}

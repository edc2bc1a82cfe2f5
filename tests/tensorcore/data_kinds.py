"""Fourteen kinds of operands. Most are chosen because their errors are not independent."""

import numpy as np


def normal(rng, m, n, k):
    return rng.standard_normal((m, k)), rng.standard_normal((k, n))


def uniform(rng, m, n, k):
    return rng.random((m, k)), rng.random((k, n))


def outlier_channels(rng, m, n, k):
    a, b = normal(rng, m, n, k)
    return a * np.where(rng.random(k) < 0.01, 60, 1), b


def relu(rng, m, n, k):
    a, b = normal(rng, m, n, k)
    return np.maximum(a, 0), b + 0.1


def heavy_tailed(rng, m, n, k):
    return np.clip(rng.standard_t(2, (m, k)), -200, 200), np.clip(rng.standard_t(3, (k, n)), -200, 200)


def sparse(rng, m, n, k):
    a, b = normal(rng, m, n, k)
    return a * (rng.random((m, k)) < 0.05), b * (rng.random((k, n)) < 0.3)


def rank_1(rng, m, n, k):
    return (np.outer(rng.standard_normal(rows), rng.standard_normal(cols)) for rows, cols in ((m, k), (k, n)))


def constant(rng, m, n, k):
    return np.full((m, k), rng.uniform(0.1, 2)), np.full((k, n), rng.uniform(-2, 2))


def cancelling_halves(rng, m, n, k):
    a, b = uniform(rng, m, n, k)
    return a * np.where(np.arange(k) < k // 2, 1, -1), b


def alternating_tiles(rng, m, n, k):
    a, b = uniform(rng, m, n, k)
    return a * (1 - 2 * (np.arange(k) // rng.choice([1, 16, 32, 64, 128, 256]) % 2)), b


def softmax_rows(rng, m, n, k):
    a, b = normal(rng, m, n, k)
    weights = np.exp(3 * a)
    return weights / weights.sum(axis=1, keepdims=True), b


def uneven_row_scales(rng, m, n, k):
    a, b = normal(rng, m, n, k)
    return a * np.exp2(rng.uniform(-8, 4, (m, 1))), b * np.exp2(rng.uniform(-4, 2, n))


def some_one_signed_rows(rng, m, n, k):
    a, b = normal(rng, m, n, k)
    return np.where(rng.random((m, 1)) < 0.1, np.abs(a), a), np.where(rng.random(n) < 0.1, np.abs(b), b)


def gram(rng, m, n, k):
    rows = rng.standard_normal((max(m, n), k))
    return rows[:m], rows[:n].T


KINDS = (
    normal,
    uniform,
    outlier_channels,
    relu,
    heavy_tailed,
    sparse,
    rank_1,
    constant,
    cancelling_halves,
    alternating_tiles,
    softmax_rows,
    uneven_row_scales,
    some_one_signed_rows,
    gram,
)

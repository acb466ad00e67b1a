"""Distances between two sets of features [N, D], in float64 (Unterthiner et al. 2018, arXiv 1812.01717)."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

_ROWS_AT_ONCE = 512  # of a matrix of all pairs, which is never held whole


def frechet_distance(a: ArrayLike, b: ArrayLike) -> float:
    """The squared Fréchet distance of the fitted Gaussians. Covariances are divided by N, as in StyleGAN-V."""
    a, b = _sets(a, b)
    root_a, root_b = _covariance_root(a), _covariance_root(b)
    # tr sqrt(A'A B'B) is the sum of the singular values of AB', which stays real when the covariances are singular.
    shared = np.linalg.svd(root_a @ root_b.T, compute_uv=False).sum()
    spread = np.square(root_a).sum() + np.square(root_b).sum() - 2 * shared
    return max(float(np.square(a.mean(0) - b.mean(0)).sum() + spread), 0.0)


def kernel_distance(a: ArrayLike, b: ArrayLike) -> float:
    """The unbiased squared MMD with the kernel (a.b / D + 1)^3. It scatters around 0 for one distribution."""
    a, b = _sets(a, b)
    n, m = len(a), len(b)
    within = _sums_within(a).sum() / (n * (n - 1)) + _sums_within(b).sum() / (m * (m - 1))
    return float(within - 2 * _sums(a, b).sum() / (n * m))


def _sets(a: ArrayLike, b: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
    if a.ndim != 2 or a.shape[1:] != b.shape[1:] or min(len(a), len(b)) < 2:
        raise ValueError(f"Both sets must be [N, D], with one D and N of 2 or more, not {a.shape} and {b.shape}.")
    return a, b


def _covariance_root(features: np.ndarray) -> np.ndarray:
    """R [min(N, D), D], of which R'R is the covariance."""
    centred = (features - features.mean(0)) / np.sqrt(len(features))
    return np.linalg.qr(centred, mode="r") if len(centred) > centred.shape[1] else centred


def _blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


def _kernel(products: np.ndarray, width: int) -> np.ndarray:
    base = products / width + 1
    return base * base * base


def _sums(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each row of `a`, the sum of its kernel with the rows of `b`."""
    return np.concatenate([_kernel(rows @ b.T, b.shape[1]).sum(1) for rows in _blocks(a)])


def _sums_within(a: np.ndarray) -> np.ndarray:
    return _sums(a, a) - _kernel(np.square(a).sum(1), a.shape[1])

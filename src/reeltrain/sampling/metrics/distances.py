"""Distances between two sets of features [N, D], in float64 (Unterthiner et al. 2018, arXiv 1812.01717)."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reeltrain.core import rng

_ROWS_AT_ONCE = 128  # the matrix of all pairs is never held whole
_FOLDS = 10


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


def standard_error(distance: Callable[[ArrayLike, ArrayLike], float], a: ArrayLike, b: ArrayLike) -> float | None:
    """Returns the jackknife standard error of `distance`, or None if a set has only two rows.

    It leaves out a tenth of one set at a time. A bootstrap would repeat rows, which biases both distances.
    """
    a, b = _sets(a, b)
    if min(len(a), len(b)) < 3:
        return None
    variance = 0.0
    for side, (cut, whole) in enumerate([(a, b), (b, a)]):
        count = min(_FOLDS, len(cut))
        folds = rng.generator("folds", side).permutation(len(cut)) % count
        variance += (count - 1) * float(np.var([distance(cut[folds != fold], whole) for fold in range(count)]))
    return variance**0.5


class Neighbour(NamedTuple):
    row: int
    distance: float
    ratio: float | None
    """`distance` over that of the nearest row in another group. None if there is none, or that one is 0."""


def nearest(samples: ArrayLike, others: ArrayLike, groups: ArrayLike) -> list[Neighbour]:
    """Returns each sample's nearest row of `others`. `groups` gives each row's group."""
    samples, others, groups = np.asarray(samples, np.float64), np.asarray(others, np.float64), np.asarray(groups)
    squares, found = np.einsum("nd,nd->n", others, others), []
    for block in _blocks(samples):
        for sample, ranking in zip(block, squares - 2 * block @ others.T, strict=True):
            row = int(ranking.argmin())
            rival = int(np.where(groups == groups[row], np.inf, ranking).argmin())
            first, second = (float(np.linalg.norm(sample - others[one])) for one in (row, rival))
            found.append(Neighbour(row, first, first / second if second and groups[rival] != groups[row] else None))
    return found


def _sets(a: ArrayLike, b: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    if a.ndim != 2 or a.shape[1:] != b.shape[1:] or min(len(a), len(b)) < 2:
        raise ValueError(f"Both sets must be [N, D], with one D and N of 2 or more, not {a.shape} and {b.shape}.")
    return a, b


def _covariance_root(features: np.ndarray) -> np.ndarray:
    """Returns R [min(N, D), D] such that R'R is the covariance."""
    centred = (features - features.mean(0)) / np.sqrt(len(features))
    return np.asarray(np.linalg.qr(centred, mode="r")) if len(centred) > centred.shape[1] else centred


def _blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


def _kernel(products: np.ndarray, width: int) -> np.ndarray:
    base = products / width + 1
    return base * base * base


def _sums(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the row sums of the kernel matrix of `a` and `b`."""
    return np.concatenate([_kernel(rows @ b.T, b.shape[1]).sum(1) for rows in _blocks(a)])


def _sums_within(a: np.ndarray) -> np.ndarray:
    return _sums(a, a) - _kernel(np.square(a).sum(1), a.shape[1])

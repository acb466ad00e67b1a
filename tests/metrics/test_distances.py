"""Against closed forms."""

import numpy as np
import pytest

from reeltrain.sampling.metrics.distances import frechet_distance, kernel_distance, nearest, standard_error


def with_moments(mean, covariance, count, rng):
    """Rows whose own mean and covariance (divided by N) are exactly these."""
    noise = rng.standard_normal((count, len(mean)))
    white = np.linalg.qr(noise - noise.mean(0))[0] * np.sqrt(count)
    return white @ np.linalg.cholesky(covariance).T + mean


def test_frechet_distance_of_gaussians_whose_covariances_do_not_commute():
    rng, a, b = np.random.default_rng(0), np.array([[2, 1], [1, 3.0]]), np.array([[1, -0.5], [-0.5, 4]])
    root = np.sqrt(np.trace(a @ b) + 2 * np.sqrt(np.linalg.det(a @ b)))  # the trace of a 2 x 2 matrix's root
    found = frechet_distance(with_moments([0, 0], a, 50, rng), with_moments([3, 4], b, 70, rng))
    assert found == pytest.approx(25 + np.trace(a + b) - 2 * root, rel=1e-10)


def test_frechet_distance_with_fewer_rows_than_features():
    rows = np.random.default_rng(0).standard_normal((10, 400))
    assert frechet_distance(rows, rows) == pytest.approx(0, abs=1e-9)
    centred = rows - rows.mean(0)
    assert frechet_distance(centred, 3 * centred + 0.5) == pytest.approx(100 + 4 * rows.var(0).sum())


def test_kernel_distance_is_the_sum_over_pairs():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((150, 400)), rng.standard_normal((7, 400)) + 0.3

    def mean(x, y):
        kernel = (x @ y.T / 400 + 1) ** 3
        return kernel[~np.eye(len(x), dtype=bool)].mean() if x is y else kernel.mean()

    assert kernel_distance(a, b) == pytest.approx(mean(a, a) + mean(b, b) - 2 * mean(a, b))


@pytest.mark.parametrize("shift", [0, 0.5])
def test_kernel_distance_of_few_gaussian_rows_is_unbiased(shift):
    rng, width = np.random.default_rng(0), 4
    square = width * shift**2
    # The squared differences of the first three moments of N(0, I) and N(m, I), weighted as the cube expands.
    expected = 3 * square / width + 3 * square**2 / width**2
    expected += (square**3 + 6 * square**2 + 3 * (width + 2) * square) / width**3
    found = [
        kernel_distance(rng.standard_normal((8, width)), rng.standard_normal((8, width)) + shift) for _ in range(3000)
    ]
    assert np.mean(found) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("distance", [frechet_distance, kernel_distance])
def test_the_standard_error_is_the_scatter_over_new_sets(distance):
    rng = np.random.default_rng(0)
    pairs = [(rng.standard_normal((60, 8)), rng.standard_normal((90, 8)) + 1) for _ in range(300)]
    errors = [standard_error(distance, *pair) for pair in pairs[:30]]
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(np.std([distance(*pair) for pair in pairs]), rel=0.2)
    assert standard_error(distance, pairs[0][0][:2], pairs[0][1]) is None


def test_the_ratio_of_a_neighbour_passes_over_its_own_group():
    others = [[0, 0], [0, 2], [0, 11]]
    assert nearest([[0, 3], [0, 11]], others, [0, 0, 1]) == [(1, 1, 1 / 8), (2, 0, 0)]
    assert nearest([[0, 3]], others, [0, 0, 0]) == [(1, 1, None)]

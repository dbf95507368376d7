import numpy as np
import pytest
from scipy import linalg

from dynsc.whole_frame.distribution import compute_fvd, compute_inception_score


def create_features(rows):
    return [{"embedding": row, "logits": row} for row in np.asarray(rows, float).tolist()]


def test_fvd_matches_the_matrix_square_root_formula():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(40, 5)) @ rng.normal(size=(5, 5)), rng.normal(1, 2, (30, 5))
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(
        a + b - 2 * linalg.sqrtm(a @ b).real
    )
    assert compute_fvd(create_features(first), create_features(second)) == pytest.approx(expected)


def test_fvd_is_exact_with_fewer_videos_than_dimensions():
    rows = np.random.default_rng(0).normal(size=(6, 768))
    assert compute_fvd(create_features(rows), create_features(rows)) == pytest.approx(0, abs=1e-8)
    assert compute_fvd(create_features(rows), create_features(rows + 0.5)) == pytest.approx(768 / 4)


def test_inception_score_counts_confidently_predicted_classes():
    assert compute_inception_score(create_features(1000 * np.eye(5)[[0, 1, 2] * 2])) == pytest.approx(3)
    assert compute_inception_score(create_features([[9, 0, 0]] * 4)) == pytest.approx(1)


def test_set_measures_are_undefined_for_a_single_video():
    features = create_features(np.eye(3))
    assert compute_fvd(features[:1], features) is None and compute_fvd(features, []) is None
    assert compute_inception_score(features[:1]) is None

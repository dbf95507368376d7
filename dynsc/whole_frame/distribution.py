"""Measures of a set of videos, from each video's `VideoFeatures`."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from dynsc.whole_frame.measures import VideoFeatures

FVD_TITLE = "FVD (VideoMAE features)"
INCEPTION_SCORE_TITLE = "IS (VideoMAE classifier)"


def compute_fvd(generated: Sequence[VideoFeatures], reference: Sequence[VideoFeatures]) -> float | None:
    """Return the squared Fréchet distance between Gaussians fitted to the two sets' embeddings.

    Lower is better. The estimate is biased upward for small sets, so compare only sets of equal size.
    Returns None if either set has fewer than two videos.
    """
    if min(len(generated), len(reference)) < 2:
        return None
    first, second = (np.array([each["embedding"] for each in videos]) for videos in (generated, reference))
    mean_distance = np.square(first.mean(0) - second.mean(0)).sum()
    first, second = _factor_covariance(first), _factor_covariance(second)
    # For covariances A'A and B'B, the trace of their product's square root is the nuclear norm of AB'.
    # Unlike a matrix square root, it is stable when there are fewer videos than dimensions.
    cross_trace = np.linalg.norm(first @ second.T, "nuc")
    return max(float(mean_distance + np.square(first).sum() + np.square(second).sum() - 2 * cross_trace), 0.0)


def compute_inception_score(generated: Sequence[VideoFeatures]) -> float | None:
    """Return exp(mean KL(p(class | video) || p(class))) over the whole set, or None for under two videos.

    Higher is better. It ranges from 1 to the smaller of the video count and the class count.
    """
    if len(generated) < 2:
        return None
    probabilities = special.softmax([each["logits"] for each in generated], axis=1)
    return float(np.exp(special.rel_entr(probabilities, probabilities.mean(0)).sum(1).mean()))


def _factor_covariance(samples: np.ndarray) -> np.ndarray:
    """Return A, of shape (min(N, D), D), such that A'A is the unbiased covariance of `samples` (N, D)."""
    return np.linalg.qr((samples - samples.mean(0)) / np.sqrt(len(samples) - 1), mode="r")

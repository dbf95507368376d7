import numpy as np
import pytest
from scipy.stats import bootstrap

from dynsc.api.evaluation.records import VideoRecord
from dynsc.api.evaluation.statistics import SCORE_COLUMNS, build_rows, estimate_mean
from dynsc.results import Metrics, Score


def create_records(model, values):
    """The reward is the negative of SR, so both must give the same ranks. None is an unscored video."""
    records = [VideoRecord(model, str(index), key=str(index)) for index in range(len(values))]
    for record, value in zip(records, values, strict=True):
        if value is not None:
            record.score = Score(video=record.name, status="scored", reward=-value, metrics=Metrics(sr=value))
    return records


def compute_cells(column, **models):
    records = {model: create_records(model, values) for model, values in models.items()}
    return [row.cells[column] for row in build_rows(records, SCORE_COLUMNS, next(iter(models)), None)]


def test_interval_agrees_with_scipy():
    values = np.random.default_rng(1).exponential(size=40)
    expected = bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    estimate = estimate_mean(values, np.arange(40))
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=0.03)


def test_repeated_videos_of_a_prompt_do_not_narrow_the_interval():
    values = np.random.default_rng(1).normal(size=12)
    once, repeated = (estimate_mean(np.repeat(values, n), np.repeat(np.arange(12), n)) for n in (1, 5))
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))
    assert (repeated.video_count, repeated.prompt_count) == (60, 12)


def test_single_prompt_has_no_interval_and_no_value_has_no_estimate():
    assert estimate_mean(np.array([1.0, 2.0]), np.zeros(2)).low is None
    assert estimate_mean(np.array([np.nan]), np.zeros(1)) is None


@pytest.mark.parametrize("column", ["sr", "reward"])
def test_ranks_follow_paired_differences_and_show_ties(column):
    base = np.linspace(0.1, 0.9, 8)
    cells = compute_cells(column, base=base, noisy=base + 0.05 * (-1) ** np.arange(8), better=base - 0.01)
    assert [(cell.rank, cell.is_tied, cell.is_significant) for cell in cells] == [
        (2, False, False),
        (1, True, False),
        (1, True, True),
    ]


def test_five_prompts_are_never_significant():
    cells = compute_cells("sr", base=[0.9] * 5, other=[0.1] * 5)
    assert [(cell.rank, cell.is_tied, cell.is_significant) for cell in cells] == [(1, True, False)] * 2


def test_difference_uses_only_the_videos_that_both_models_have():
    base, other = compute_cells("sr", base=[0.2, 0.4, 0.9], other=[0.1, 0.3, None])
    assert (base.mean, other.mean, other.difference.mean) == pytest.approx((0.5, 0.2, -0.1))
    assert other.difference.video_count == 2


def test_diversity_interval_agrees_with_recomputing_it_on_each_resample():
    appearances = np.random.default_rng(0).normal(0.3, 0.1, (100, 4))
    records = create_records("model", [0.0] * 100)
    for record, appearance in zip(records, appearances, strict=True):
        record.score.appearance = appearance.tolist()

    def compute_diversity(indices):
        sample = appearances[indices]
        return 1 - (sample @ sample.T)[indices[:, None] != indices].mean()

    expected = bootstrap([np.arange(100)], compute_diversity, n_resamples=4000, method="percentile", rng=0)
    cell = build_rows({"model": records}, SCORE_COLUMNS, "model", None)[0].cells["diversity"]
    assert cell.mean == pytest.approx(compute_diversity(np.arange(100)))
    assert cell.high - cell.low == pytest.approx(np.ptp(expected.confidence_interval), rel=0.15)

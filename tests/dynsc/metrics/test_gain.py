import numpy as np
import pytest
from scipy import stats

from dynsc.errors import DynscError
from dynsc.metrics.gain import NOT_POSITIVE, Comparison, Gain, _has_more_cuts, compare_scores
from dynsc.metrics.guards import compute_guard_means
from tests.support.scores import EMPTY, FAILED, create_score


def create_scores(levels=(1.0,) * 100, **changes):
    return [create_score(level, index, **changes) for index, level in enumerate(levels)]


def test_gain_is_the_mean_of_the_six_reductions():
    result = compare_scores(create_scores(), create_scores(metrics={"sr": 0.4, "ed": 1.3}))
    assert result.gain.mean == pytest.approx((0.6 - 0.3) / 6)
    assert result.faults == []


def test_interval_is_a_paired_bootstrap():
    random = np.random.default_rng(1)
    base = random.exponential(size=200)
    trained = base * random.uniform(0.6, 1.0, 200)
    expected = stats.bootstrap(
        (base, trained),
        lambda a, b: 1 - b.mean() / a.mean(),
        paired=True,
        method="percentile",
        random_state=0,
    ).confidence_interval
    gain = compare_scores(create_scores(base), create_scores(trained)).gain
    assert (gain.low, gain.high) == pytest.approx(expected, abs=0.003)


def test_metric_at_zero_is_left_out_and_named():
    result = compare_scores(create_scores(metrics={"sr": 0, "er": 0}), create_scores([0.5] * 100))
    assert result.left_out == ["sr", "er"]
    assert result.gain.mean == pytest.approx(0.5)


def test_null_metric_is_not_counted_as_zero():
    trained = create_scores([1.0] * 50) + create_scores([1.0] * 50, metrics={"ed": None})
    assert compare_scores(create_scores(), trained).gain.mean == pytest.approx(0)


@pytest.mark.parametrize(("guard", "baseline"), [("subjects", 2), ("size", 0.1), ("motion", 0.1)])
@pytest.mark.parametrize(("factor", "valid"), [(0.89, False), (0.9, True), (1.1, True), (1.11, False)])
@pytest.mark.slow
def test_guard_band_applies_in_both_directions(guard, baseline, factor, valid):
    faults = compare_scores(create_scores(), create_scores([0.5] * 100, **{guard: baseline * factor})).faults
    assert [fault.split()[0] for fault in faults] == ([] if valid else [guard])


def test_diversity_is_measured_across_videos():
    assert compute_guard_means(create_scores([1.0] * 4))["diversity"] == pytest.approx(4 / 6)
    assert compare_scores(create_scores(), [create_score(0.1)] * 100).faults == [
        "diversity changed by -100.0%"
    ]


@pytest.mark.parametrize(("emptied", "valid"), [(2, True), (3, False)])
def test_emptying_videos_is_not_a_gain(emptied, valid):
    assert (
        compare_scores(create_scores(), create_scores([0.5] * 100)[emptied:] + [EMPTY] * emptied).faults == []
    ) == valid


def test_failed_pairs_are_dropped_and_many_invalidate_the_gain():
    result = compare_scores(create_scores([9.0] + [1.0] * 99), [FAILED, *create_scores([0.5] * 100)[1:]])
    assert (result.videos, result.gain.mean, result.faults) == (99, pytest.approx(0.5), [])
    assert (
        "could not be scored"
        in compare_scores(create_scores(), [FAILED] * 10 + create_scores()[10:]).faults[0]
    )


def test_presets_are_not_mixed():
    with pytest.raises(DynscError, match="different presets"):
        compare_scores(create_scores(), create_scores(preset="p@2"))


def test_differences_have_paired_intervals():
    random = np.random.default_rng(2)
    base = random.exponential(size=200)
    trained = base + random.normal(-0.1, 0.05, 200)
    low, high = stats.bootstrap(
        (trained - base,), np.mean, method="percentile", random_state=0
    ).confidence_interval
    differences = compare_scores(create_scores(base), create_scores(trained, motion=0.08)).differences
    assert (differences["mad"].low, differences["mad"].high) == pytest.approx((low, high), abs=0.001)
    assert (differences["reward"].low, differences["reward"].high) == pytest.approx((-high, -low), abs=0.001)
    assert differences["motion"].mean == pytest.approx(-0.02)


def test_difference_uses_only_pairs_that_have_both_values():
    differences = compare_scores(
        create_scores([9.0, 2.0]), [EMPTY, create_score(0.5, metrics={"ed": None})]
    ).differences
    sr = differences["sr"]
    assert (sr.pairs, sr.base, sr.mean, sr.low, sr.high) == (1, 2, -1.5, None, None)
    assert differences["ed"] is None
    assert (differences["reward"].pairs, differences["reward"].mean) == (2, pytest.approx(0.25))


def test_checkpoint_at_the_edge_of_the_band_ranks_below_a_safe_one():
    def get_selection_key(level, size):
        return compare_scores(
            [create_score(1, i) for i in range(4)], [create_score(level, i, size=size) for i in range(4)]
        ).get_selection_key()

    assert get_selection_key(0.8, 0.1) > get_selection_key(0.9, 0.1) > get_selection_key(0.5, 0.109)
    assert get_selection_key(0.5, 0.12) is None


def update_scores(scores, **fields):
    return [score.model_copy(update=fields) for score in scores]


def add_cuts(scores, cut_counts):
    return [
        score.model_copy(update={"cuts": [1.0] * count})
        for score, count in zip(scores, cut_counts, strict=True)
    ]


def test_losing_the_subjects_of_a_hard_video_is_not_an_improvement():
    base = [create_score(50.0, size=5.0), *create_scores()[1:]]
    result = compare_scores(base, [EMPTY, *create_scores([1.03] * 100)[1:]])
    assert result.gain.mean == pytest.approx(-0.03)
    assert result.means["mrd"].ratio == pytest.approx(1.03)
    assert result.means["mrd"].base == pytest.approx(result.differences["mrd"].base)
    assert (result.guards["size"], result.guards["diversity"]) == pytest.approx((1, 1))
    assert result.guards["subjects"] == pytest.approx(0.99)


def test_metric_that_only_the_trained_set_lacks_leaves_no_gain():
    result = compare_scores(create_scores(), create_scores([0.5] * 100, metrics={"ed": None}))
    assert result.gain is None and not result.is_valid


@pytest.mark.parametrize("level", [1.0, 1.4])
def test_gain_that_is_not_positive_is_never_valid(level):
    result = compare_scores(create_scores(), create_scores([level] * 100))
    stored_without_fault = Comparison.model_validate(result.model_dump() | {"faults": []})
    for comparison in (result, stored_without_fault, Comparison.model_validate(result.model_dump())):
        assert comparison.faults == [NOT_POSITIVE]
        assert not comparison.is_valid and comparison.get_selection_key() is None
        assert comparison.describe_verdict().startswith("No valid gain")


@pytest.mark.parametrize(
    ("duration_seconds", "sampled_fps", "is_valid"),
    [
        (2.5, 16, False),
        (10, 16, False),
        (4.938, 16, False),
        (5, 8, False),
        (5.03, 15.9, True),
        (None, None, True),
    ],
)
def test_each_pair_needs_one_duration_and_frame_rate(duration_seconds, sampled_fps, is_valid):
    base = update_scores(create_scores(), duration_seconds=5, sampled_fps=16)
    trained = update_scores(create_scores([0.5] * 100), duration_seconds=5, sampled_fps=16)
    trained[:1] = update_scores(trained[:1], duration_seconds=duration_seconds, sampled_fps=sampled_fps)
    result = compare_scores(base, trained)
    assert (result.is_valid, result.mismatched_pairs) == (is_valid, int(not is_valid))


@pytest.mark.parametrize(
    ("base_cuts", "trained_cuts", "is_valid"),
    [
        ([0] * 20, [2] * 20, False),
        ([0] * 20, [1] + [0] * 19, False),
        ([0] * 100, [1] * 3 + [0] * 97, False),
        ([1] * 10 + [0] * 90, [0] * 10 + [1] * 30 + [0] * 60, False),
        ([0] * 512, [1] * 2 + [0] * 510, True),
        ([1] * 10 + [0] * 90, [0] * 10 + [1] * 14 + [0] * 76, True),
        ([1] * 20, [0] * 20, True),
    ],
)
def test_more_cuts_count_against_validity(base_cuts, trained_cuts, is_valid):
    count = len(base_cuts)
    result = compare_scores(
        add_cuts(create_scores([1.0] * count), base_cuts),
        add_cuts(create_scores([0.5] * count), trained_cuts),
    )
    assert result.faults == ([] if is_valid else [f"cuts rose from {sum(base_cuts)} to {sum(trained_cuts)}"])


def test_gain_that_comes_only_from_pairs_with_more_cuts_is_not_valid():
    trained = add_cuts(create_scores([0.0] * 2 + [1.0] * 98), [1] * 2 + [0] * 98)
    assert compare_scores(create_scores(), trained).faults == ["cuts rose from 0 to 2"]


@pytest.mark.parametrize("cuts_per_video", [0.002, 0.02, 0.2])
def test_equal_cut_rates_rarely_invalidate_a_gain(cuts_per_video):
    random = np.random.default_rng(0)
    values = np.stack([np.ones((512, 6)), np.full((512, 6), 0.5)])
    changes = np.diff(random.poisson(cuts_per_video, (500, 512, 2)))[..., 0]
    assert np.mean([_has_more_cuts(each, values) for each in changes]) < 0.03


@pytest.mark.parametrize(
    ("gain", "faults", "expected"),
    [
        (None, [], "invalid"),
        (Gain(mean=0.3, low=0.2, high=0.4), ["motion changed by -20.0%"], "invalid"),
        (Gain(mean=-0.3, low=-0.4, high=-0.2), ["motion changed by -20.0%"], "invalid"),
        (Gain(mean=0.3, low=0.2, high=0.4), [], "valid"),
        (Gain(mean=-0.3, low=-0.4, high=-0.2), [], "worse"),
        (Gain(mean=0.1, low=0.0, high=0.2), [], "inconclusive"),
        (Gain(mean=-0.1, low=-0.2, high=0.0), [], "inconclusive"),
    ],
)
def test_verdict_follows_faults_and_interval(gain, faults, expected):
    comparison = Comparison(videos=8, gain=gain, means={}, guards={}, left_out=[], faults=faults)
    assert comparison.verdict == expected

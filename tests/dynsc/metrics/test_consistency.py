"""Embeddings here are points on a circle, so every expected value follows from a cosine."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynsc.metrics.consistency import compute_expected_metrics, compute_metrics, select_observations
from dynsc.metrics.guards import compute_video_guards
from dynsc.perception.events.event_detection import detect_events
from dynsc.perception.trajectory import Trajectory


def create_trajectory(degrees, start=0.0, fps=16, id=1, **fields):
    angles, count = np.radians(degrees), len(degrees)
    defaults = {
        "valid_mask": np.ones(count, bool),
        "centers": np.zeros((count, 2)),
        "areas": np.full(count, 0.1),
    }
    times = start + np.arange(count) / fps
    embeddings = np.column_stack([np.cos(angles), np.sin(angles)])
    return Trajectory(
        id, "thing", 1 / fps, times, embeddings, boxes=np.zeros((count, 4)), **defaults | fields
    )


def get_distance(degrees):
    return 1 - math.cos(math.radians(degrees))


def test_distances_match_a_linear_identity_drift():
    # Pairs lie at 1, 5, ... 29 degrees; the reference at 3 and the end at 27.
    metrics = compute_metrics([create_trajectory(np.arange(16) * 2)], [], 15 / 16)
    assert metrics.mad == pytest.approx(get_distance(4))
    assert metrics.ed == pytest.approx(get_distance(24))
    assert metrics.wfd == pytest.approx(get_distance(26))
    assert metrics.mrd == pytest.approx(sum(map(get_distance, [2, 2, 6, 10, 14, 18, 22, 26])) / 8)
    assert (metrics.sr, metrics.er) == (0, 0)


def test_excursion_shows_in_the_worst_distance_but_not_at_the_end():
    metrics = compute_metrics([create_trajectory([0] * 8 + [90] * 2 + [0] * 6)], [], 15 / 16)
    assert (metrics.mad, metrics.ed, metrics.mrd, metrics.wfd) == pytest.approx((2 / 7, 0, 1 / 8, 1))


def test_boundaries_are_trimmed_unless_they_are_the_videos():
    degrees = [90] * 4 + [0] * 12 + [90] * 4
    assert compute_metrics([create_trajectory(degrees, start=1)], [], 10).wfd == pytest.approx(0)
    assert compute_metrics([create_trajectory(degrees, start=0)], [], 10).ed == pytest.approx(1)
    assert compute_metrics([create_trajectory(degrees, start=1)], [], 1 + 19 / 16).ed == pytest.approx(1)


def test_events_still_see_the_boundaries():
    [event] = detect_events(create_trajectory([90] * 2 + [0] * 18, start=1), 0.5)
    assert (event.kind, event.seconds) == ("mutation", 1.125)


@pytest.mark.parametrize("before", [8, 9])
def test_step_is_one_mutation_wherever_it_falls_in_a_pair(before):
    trajectory = create_trajectory([0] * before + [60] * 10)
    assert [event.seconds for event in detect_events(trajectory, 0.49)] == [before / 16]
    assert detect_events(trajectory, 0.51) == []


def test_invalid_observations_are_not_compared():
    degrees = np.array([0] * 8 + [90] * 4 + [0] * 8)
    trajectory = create_trajectory(degrees, valid_mask=degrees == 0)
    assert detect_events(trajectory, 0.1) == []
    assert compute_metrics([trajectory], [], 19 / 16).wfd == pytest.approx(0)


def test_rates_and_means_over_trajectories():
    faulty = create_trajectory([0] * 32, id=1, abrupt_events=(("appearance", 0.0), ("disappearance", 2.0)))
    others = [create_trajectory([0] * 24 + [90] * 24, id=2), create_trajectory([0] * 48, id=3)]
    events = [event for each in (faulty, *others) for event in detect_events(each, 0.5)]
    metrics = compute_metrics([faulty, *others], events, 47 / 16)
    assert (metrics.sr, metrics.er, metrics.ed) == pytest.approx((2 / 3, 100 * 3 / 8, 1 / 3))


def test_undefined_metrics_are_null():
    assert set(compute_metrics([], [], 5).model_dump().values()) == {None}
    short = compute_metrics([create_trajectory([0] * 15)], [], 14 / 16)
    assert (short.mad, short.ed, short.mrd, short.wfd) == (0, None, None, None)
    assert compute_metrics([create_trajectory([0] * 7, fps=4)], [], 6 / 4).ed is None
    assert compute_metrics([create_trajectory([0] * 8, fps=4)], [], 7 / 4).ed == 0


@given(st.lists(st.floats(-80, 80), min_size=16, max_size=40), st.floats(0, 360))
def test_only_the_angles_between_embeddings_matter(degrees, rotation):
    last = (len(degrees) - 1) / 16
    plain, rotated = (
        compute_metrics([create_trajectory(np.array(degrees) + each)], [], last) for each in (0, rotation)
    )
    assert rotated.model_dump() == pytest.approx(plain.model_dump(), abs=1e-9)
    assert 0 <= plain.mrd <= plain.wfd + 1e-12


def test_guards_count_travel_and_not_jitter():
    times = np.arange(32) / 16
    travel = np.column_stack([0.03 * times, 0.04 * times])
    jitter = 0.02 * np.column_stack([(-1) ** np.arange(32)] * 2)
    guards = compute_video_guards([create_trajectory([0] * 32, centers=travel + jitter)], frame_count=64)
    assert (guards.subjects, guards.size, guards.motion) == pytest.approx((0.5, 0.1, 0.05))
    assert compute_video_guards(
        [create_trajectory([0] * 32, centers=jitter)], frame_count=32
    ).motion == pytest.approx(0)


def test_crowded_video_is_measured_on_its_few_valid_observations():
    degrees = np.array([0, 0, 90, 90, 90, 90, 90, 90, 30, 30])
    rarely_valid, never_valid = (
        create_trajectory(degrees, fps=4, valid_mask=degrees < 90),
        create_trajectory(degrees, fps=4, valid_mask=degrees < 0),
    )
    assert compute_metrics([rarely_valid], [], 9 / 4).wfd is None
    assert compute_metrics(select_observations([rarely_valid], 9 / 4), [], 9 / 4).wfd == pytest.approx(
        get_distance(30)
    )
    assert compute_metrics(select_observations([never_valid], 9 / 4), [], 9 / 4).wfd == pytest.approx(1)
    with_valid = select_observations([never_valid, create_trajectory([0] * 10, fps=4, id=2)], 9 / 4)
    assert compute_metrics(with_valid, [], 9 / 4).wfd == 0
    assert (
        compute_metrics(select_observations([create_trajectory([0] * 3, fps=4)], 9 / 4), [], 9 / 4).wfd
        is None
    )


def test_expectation_counts_tracks_and_events_by_their_probability():
    confident, borderline = (
        create_trajectory([0] * 16, gradual_probability=0.4),
        create_trajectory([0] * 8 + [90] * 8, id=2, weight=0.25),
    )
    expectation, track_count = compute_expected_metrics(
        [confident, borderline], detect_events(borderline, 0.5), 15 / 16
    )
    assert (expectation.sr, expectation.wfd, track_count) == pytest.approx((0.65 / 1.25, 0.25 / 1.25, 1.25))

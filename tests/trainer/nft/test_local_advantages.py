import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynsc.config.model import ClipShape
from dynsc.config.nft import ObjectiveConfig
from dynsc.errors import DynscError
from dynsc.generators.architecture import Geometry
from dynsc.results import Event
from dynsc_trainer.nft.advantages import compute_advantages
from dynsc_trainer.nft.local_advantages import LatentGrid, compute_local_advantages
from tests.support.advantages import compute_masked_advantages
from tests.support.runs import load_short_demo
from tests.support.scores import EMPTY, FAILED, create_score

GRID = LatentGrid.from_geometry(Geometry(family="test"), ClipShape(frames=41, height=64, width=128, fps=8))
UNCLIPPED = ObjectiveConfig(advantage_clip=100)
UPPER_RIGHT, LOWER_LEFT = (0.73, 0.09, 0.83, 0.29), (0.1, 0.7, 0.2, 0.9)


def create_video_score(*event_times):
    """Two still subjects, of which the upper right one has the events."""
    boxes = {1: UPPER_RIGHT, 2: LOWER_LEFT}
    paths = {track: [(frame / 8, *box) for frame in range(41)] for track, box in boxes.items()}
    events = [Event(track=1, kind="mutation", seconds=seconds) for seconds in event_times]
    return create_score().model_copy(update={"paths": paths, "events": events})


def test_latent_cell_time_is_the_center_of_its_frames():
    assert (GRID.times * 8).tolist()[:3] == [0, 2.5, 6.5]


def test_event_lowers_the_advantage_at_its_position_and_time():
    faulty, clean = compute_local_advantages(
        [create_video_score(3.3), create_video_score()], GRID, 0, UNCLIPPED
    )
    assert np.unravel_index(int(faulty.argmin()), faulty.shape) == (7, 1, 12)
    assert clean[7, 1, 12] > 0 > faulty[7, 1, 12]
    torch.testing.assert_close(faulty[:, 5:, :5], clean[:, 5:, :5], atol=0.01, rtol=0)
    torch.testing.assert_close(faulty[0], clean[0], atol=0.01, rtol=0)


def test_empty_video_has_the_average_local_advantage():
    clean, faulty, nothing = compute_local_advantages(
        [create_video_score(), create_video_score(2, 3), EMPTY], GRID, 0, UNCLIPPED
    ).sum((1, 2, 3))
    assert clean > nothing > faulty
    assert float(nothing) == pytest.approx(float(clean + faulty) / 2, abs=0.01)


@pytest.mark.parametrize("presence_weight", [-0.1, 0, 0.1])
def test_local_advantage_without_events_follows_the_presence_weight(presence_weight):
    [local] = compute_local_advantages([create_video_score()], GRID, presence_weight, ObjectiveConfig())
    assert (local[5, 1, 12] - local[5, 7, 15]).sign() == np.sign(presence_weight)


def test_scores_without_paths_are_refused():
    with pytest.raises(AssertionError, match="scored with paths"):
        compute_local_advantages(
            [create_video_score(), create_video_score().model_copy(update={"paths": None})],
            GRID,
            0,
            ObjectiveConfig(),
        )


@given(
    st.lists(st.floats(-9, 0) | st.sampled_from([np.nan, -np.inf]), min_size=1, max_size=9), st.integers(1, 5)
)
def test_local_advantages_sum_to_zero_per_cell_and_exclude_failures(rewards, extremes):
    rewards, local = np.array(rewards), torch.randn(len(rewards), 2, 3, 4, generator=torch.Generator())
    members, advantages = compute_masked_advantages(rewards, local, local_credit=0.7, extremes=extremes)
    assert len(members) == min((~np.isnan(rewards)).sum(), 2 * extremes)
    assert not np.isnan(rewards[members]).any()
    torch.testing.assert_close(advantages.sum(0), torch.zeros(1, 2, 3, 4))


def test_per_video_advantage_is_weighted_by_one_minus_local_credit():
    rewards = np.array([-1, -2, -np.inf, -4])
    _, advantages = compute_masked_advantages(rewards, torch.zeros(4, 2, 3, 4), local_credit=0.75)
    torch.testing.assert_close(advantages[:, 0, 1, 2, 3], 0.25 * compute_masked_advantages(rewards)[1])


def test_each_group_gets_the_local_advantages_of_its_own_videos():
    stage = load_short_demo("stages.0.group_size=3", "stages.0.objective.local_credit=0.5").stages[0]
    scores = [FAILED, create_video_score(), FAILED, create_video_score(), FAILED, create_video_score(3.3)]
    rewards = np.array([np.nan, -1, np.nan, -1, np.nan, -1])
    [(index, (members, advantages))] = compute_advantages(scores, rewards, 0, GRID, stage).items()
    assert (index, members.tolist()) == (1, [0, 2])
    assert advantages[0, 0, 7, 1, 12] > 0 > advantages[1, 0, 7, 1, 12]


def test_local_credit_requires_the_sr_cost():
    with pytest.raises(DynscError, match="local_credit trains on events"):
        load_short_demo("stages.0.reward.costs=[wfd]", "stages.0.objective.local_credit=0.5")


def test_gradual_event_lowers_the_advantage_over_its_span():
    gradual = create_video_score()
    gradual.events = [Event(track=1, kind="mutation", seconds=1.5, form="morph", start=1, end=4)]
    faulty, clean = compute_local_advantages([gradual, create_video_score()], GRID, 0, UNCLIPPED)[:, :, 1, 12]
    penalty = clean - faulty
    inside, outside = (GRID.times > 1.5) & (GRID.times < 3.5), (GRID.times < 0.2) | (GRID.times > 4.8)
    assert penalty[inside].min() > 0.75 * penalty.max() and penalty[outside].max() < 0.3 * penalty.max()

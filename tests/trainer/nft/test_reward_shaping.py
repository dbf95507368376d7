import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynsc.config.nft import RewardConfig, SteeringConfig
from dynsc.errors import DynscError
from dynsc_trainer.nft.advantages import compute_group_advantages
from dynsc_trainer.nft.reward_shaping import ConstraintController
from tests.support.advantages import compute_masked_advantages
from tests.support.scores import EMPTY, FAILED, create_score

STEERING = SteeringConfig()


def create_controller():
    return ConstraintController.from_baseline([create_score(0.5, index) for index in range(8)])


def compute_score_advantages(scores):
    statuses = np.array([score.status for score in scores])
    rewards = create_controller().compute_rewards(scores, None, STEERING)
    return compute_group_advantages(
        rewards, failed_mask=statuses == "failed", no_subject_mask=statuses == "no_subjects"
    )


def test_costs_are_scaled_by_the_baseline_and_not_by_the_batch():
    controller = create_controller()
    assert controller.compute_rewards(
        [create_score(0.5), create_score(2.5)], None, STEERING
    ).tolist() == pytest.approx([-1, -2])
    assert controller.compute_rewards([create_score(0.5), create_score(0.1)], None, STEERING)[
        0
    ] == pytest.approx(-1)


@pytest.mark.parametrize(("guard", "baseline"), [("subjects", 2), ("size", 0.1), ("motion", 0.1)])
@pytest.mark.parametrize("factor", [0.8, 1.01, 1.2])
def test_controller_opposes_a_constraint_error(guard, baseline, factor):
    controller = create_controller()
    for _ in range(10):
        controller.update_errors(
            [create_score(0.5, index, **{guard: baseline * factor}) for index in range(8)], None, STEERING
        )
    less, more = controller.compute_rewards(
        [create_score(0.5, **{guard: baseline * each}) for each in (0.9, 1.1)], None, STEERING
    )
    assert np.sign(more - less) == {0.8: 1, 1.01: 0, 1.2: -1}[factor]


def test_integral_term_grows_under_a_persistent_error():
    controller, signals = create_controller(), []
    for _ in range(40):
        controller.update_errors([create_score(0.5, index, size=0.105) for index in range(8)], None, STEERING)
        less, more = controller.compute_rewards(
            [create_score(0.5, size=size) for size in (0.09, 0.11)], None, STEERING
        )
        signals.append(less - more)
    assert signals[39] > 1.3 * signals[19] > 0


def test_low_diversity_rewards_the_outlier():
    controller, batch = create_controller(), [create_score(0.5, 0)] * 7 + [create_score(0.5, 1)]
    controller.update_errors(batch, None, STEERING)
    assert controller.compute_rewards(batch, None, STEERING).argmax() == 7


def test_diversity_error_ignores_videos_of_the_same_prompt():
    def create_group_scores(prompts):
        return [create_score(0.5, prompt) for prompt in prompts], prompts

    controller = ConstraintController.from_baseline(*create_group_scores([0, 1] * 16))
    controller.update_errors(*create_group_scores([0] * 8 + [1] * 8), STEERING)
    assert controller.constraint_error["diversity"] == 0


def test_no_subject_video_ranks_last_and_failed_video_is_excluded():
    members, advantages = compute_score_advantages(
        [create_score(0.50), FAILED, create_score(0.51), EMPTY, create_score(0.52)]
    )
    best, middle, empty, worst = advantages.tolist()
    assert members.tolist() == [0, 2, 3, 4]
    assert best - middle > 0.5 and middle - worst > 0.5 and worst > empty + 2
    assert float(advantages.sum()) == pytest.approx(0, abs=1e-6)


def test_group_of_empty_videos_is_a_tie():
    assert compute_score_advantages([EMPTY] * 3)[1].tolist() == [0, 0, 0]


def test_baseline_without_subjects_is_an_error():
    with pytest.raises(DynscError, match="5 of 8 videos from the base model have no subjects"):
        ConstraintController.from_baseline([create_score()] * 3 + [EMPTY] * 5)


def test_only_the_chosen_costs_count():
    controller = ConstraintController.from_baseline(
        [create_score(0.5, index) for index in range(8)], None, RewardConfig(costs=("sr", "mad"))
    )
    drifting, jumping = (
        create_score(0.5).model_copy(update={"costs": create_score(0.5).costs | {name: 2.5}})
        for name in ("wfd", "sr")
    )
    assert controller.compute_rewards([drifting, jumping], None, STEERING).tolist() == pytest.approx(
        [-1, -1.5]
    )


@pytest.mark.parametrize("unit", [0.01, 100])
def test_term_weight_is_relative_to_consistency_at_any_scale(unit):
    def create_video_score(level, match):
        return create_score(level).model_copy(update={"rewards": {"match": unit * match}})

    controller = ConstraintController.from_baseline(
        [create_video_score(0.2, 1), create_video_score(0.8, 2)], None, RewardConfig(terms={"Match": 0.5})
    )
    plain, matching, consistent = controller.compute_rewards(
        [create_video_score(0.8, 1), create_video_score(0.8, 2), create_video_score(0.2, 1)], None, STEERING
    )
    assert matching - plain == pytest.approx(0.5 * (consistent - plain))


@given(st.lists(st.floats(-9, 0) | st.sampled_from([np.nan, -np.inf]), max_size=12), st.integers(1, 7))
def test_extremes_are_the_best_and_worst_and_keep_their_differences(rewards, extremes):
    (all_members, all_advantages), (members, advantages) = (
        compute_masked_advantages(rewards, extremes=each) for each in (None, extremes)
    )
    kept = np.isin(all_members, members)
    assert len(members) == kept.sum() == min(len(all_members), 2 * extremes)
    torch.testing.assert_close(advantages, all_advantages[kept] - all_advantages[kept].mean())
    ranked = all_advantages[kept].sort().values
    assert all(ranked[extremes - 1] <= left <= ranked[extremes] for left in all_advantages[~kept])


def test_logged_parts_sum_to_the_mean_reward_of_the_scored_videos():
    controller, scores = (
        create_controller(),
        [create_score(0.5, 0, size=0.2), create_score(2.5, 1, size=0.15), EMPTY, FAILED],
    )
    scores[0].terms["cuts"] = -20.0
    controller.update_errors(scores, None, STEERING)
    parts = controller.compute_mean_parts(scores, None, STEERING)
    assert sum(parts.values()) == pytest.approx(controller.compute_rewards(scores, None, STEERING)[:2].mean())
    assert (parts["cost_mad"], parts["cuts"], parts["clipping"]) == pytest.approx((-1.5 / 4, -10, 5.5))
    assert parts["steering_size"] < 0

"""A reward as a list of addends, each described in words."""

from collections.abc import Mapping
from typing import NamedTuple

from dynsc.results import Score
from dynsc.rewards.consistency import NO_SUBJECTS
from dynsc_console.formatting.text import PENALTY_DESCRIPTIONS

COST_DESCRIPTIONS = {
    "sr": "subjects that appear, disappear or mutate",
    "mad": "change in appearance from frame to frame",
    "wfd": "identity drift at its worst",
    "mrd": "identity drift on average",
}
TOLERANCE = 1e-9


class RewardComponent(NamedTuple):
    description: str
    value: float
    formula: str = ""
    is_penalty: bool = False


def list_reward_components(score: Score, scales: Mapping[str, float]) -> list[RewardComponent]:
    """Return addends that sum to `score.reward`, most negative first. Only a `scored` video has any.

    Args:
        scales: The preset's typical value of each cost.
    """
    if score.status != "scored" or score.reward is None:
        return []
    components = [
        RewardComponent(
            COST_DESCRIPTIONS[name],
            -cost / scales[name] / len(score.costs),
            f"{name.upper()} cost {cost:.4f} ÷ typical {scales[name]:.4g} ÷ {len(score.costs)}",
        )
        for name, cost in score.costs.items()
    ]
    components += [
        RewardComponent(description, score.terms[name], is_penalty=True)
        for name, description in PENALTY_DESCRIPTIONS.items()
        if score.terms.get(name)
    ]
    components.sort(key=lambda component: component.value)
    remainder = score.reward - sum(component.value for component in components)
    if abs(remainder) > TOLERANCE:
        is_clipped = score.reward == NO_SUBJECTS
        description = f"clipping at {NO_SUBJECTS:g}" if is_clipped else "other reward terms and weights"
        components.append(RewardComponent(description, remainder))
    return components

"""The guarded DynSC reward on all four costs (`dynsc`), and on the local and the global pair."""

from functools import partial

from dynsc.rewards.consistency import NO_SUBJECTS, compute_guarded_reward, compute_paper_reward
from dynsc.rewards.registry import RewardContext, Term, TermInput

COST_PAIRS = {"dynsc_local": ("sr", "mad"), "dynsc_global": ("wfd", "mrd")}


def create_terms(context: RewardContext) -> list[Term]:
    def compute_pair_reward(cost_names: tuple[str, str], sample: TermInput) -> float:
        if not sample.score.costs:
            return NO_SUBJECTS
        paper_reward = compute_paper_reward(sample.score.costs, context.preset.reward.scales, cost_names)
        return compute_guarded_reward(sample.score.terms | {"paper": paper_reward})

    return [
        Term("dynsc", lambda sample: compute_guarded_reward(sample.score.terms), needs_tracking=True),
        *(
            Term(name, partial(compute_pair_reward, cost_names), needs_tracking=True)
            for name, cost_names in COST_PAIRS.items()
        ),
    ]

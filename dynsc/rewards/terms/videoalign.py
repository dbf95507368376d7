"""The terms of the VideoAlign reward model: one per dimension, and `videoalign`, their sum."""

__lazy_modules__ = ["dynsc.rewards.videoalign_model"]

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from dynsc.perception.backends import translate_load_errors
from dynsc.rewards.registry import RewardContext, Term, TermInput
from dynsc.rewards.videoalign_model import VideoAlignModel
from dynsc.rewards.weights import VIDEOALIGN_TERMS


def create_terms(context: RewardContext) -> list[Term]:
    if context.videoalign is None:
        return []
    with translate_load_errors(context.videoalign):
        model = VideoAlignModel(Path(context.videoalign).expanduser(), context.device)
    executor = ThreadPoolExecutor(1, "dynsc-model")

    def compute_reward(name: str, sample: TermInput) -> float:
        if name not in sample.cache:  # one forward pass gives all four terms
            frames = model.sample_frames(sample.video)
            rewards = executor.submit(model.compute_rewards, frames, sample.prompt or "").result()
            sample.cache.update(zip(VIDEOALIGN_TERMS, [sum(rewards), *rewards], strict=True))
        return sample.cache[name]

    return [
        Term(name, partial(compute_reward, name), needs_prompt=True, identity=model.identity)
        for name in VIDEOALIGN_TERMS
    ]

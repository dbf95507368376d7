"""A worker that neither samples nor scores, for fast tests of the trainer's control flow."""

import random
from functools import lru_cache

import torch

from dynsc.exchange.messages import (
    DescribeServerResult,
    DescribeServerTask,
    EncodeResult,
    Rollout,
    RolloutResult,
    RolloutTask,
)
from dynsc.perception.presets import PRESETS
from tests.support.scores import create_score

SHAPES = PRESETS["shapes"]


@lru_cache(maxsize=1)
def encode_any_prompt(generator):
    [conditioning] = generator.encode_prompts(["a red circle"])
    return conditioning


class MockWorker:
    """Its answer depends on all that decides a real one: the policy, sampler, shape, prompt and seed.

    `get_level` gives a task's typical cost. Each task is passed to `on_task`.
    """

    def __init__(
        self, generators, artifacts, get_level=lambda task: 1.0, on_task=lambda task: None, preset=SHAPES
    ):
        self._preset = preset
        self._generators, self._artifacts, self._get_level, self._spy = (
            generators,
            artifacts,
            get_level,
            on_task,
        )

    def __call__(self, task):
        self._spy(task)
        if isinstance(task, DescribeServerTask):
            return DescribeServerResult(
                fingerprint=self._preset.fingerprint,
                calibrated=self._preset.calibrated,
                term_names=("motion",),
            )
        generator = self._generators(task.model)
        if not isinstance(task, RolloutTask):
            name = self._artifacts.save_tensors(encode_any_prompt(generator))
            return EncodeResult(conditioning=(name,) * len(task.prompts))
        size, level = generator.geometry.get_latent_shape(task.shape), self._get_level(task)
        return RolloutResult(
            items=tuple(self._create_rollout(task, sample, level, size) for sample in task.samples)
        )

    def _create_rollout(self, task, sample, level, latent_size):
        noise = random.Random(f"{task.policy} {task.sampler} {task.shape} {sample.prompt} {sample.seed}")
        score = create_score(level * noise.uniform(0.99, 1.01), preset=self._preset.fingerprint)
        angle = random.Random(sample.seed).random()
        score = score.model_copy(
            update={
                "appearance": [angle, 1 - angle],
                "rewards": {name: noise.random() for name in task.terms},
            }
        )
        latents = video = None
        if task.keep_latents:
            generator = torch.Generator().manual_seed(noise.getrandbits(32))
            latents = self._artifacts.save_tensors({"latents": torch.randn(latent_size, generator=generator)})
        if task.keep_videos:
            video = self._artifacts.save_tensors({"seed": torch.tensor(sample.seed)})
        return Rollout(score=score, latents=latents, video=video)

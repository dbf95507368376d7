"""The rollout worker. It samples videos and has them scored, and its only state is a cache."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from dynsc.client import RewardClient
from dynsc.config.model import ModelConfig
from dynsc.errors import DynscError
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.messages import (
    DescribeServerResult,
    DescribeServerTask,
    PublishedAdapter,
    Result,
    Rollout,
    RolloutResult,
    RolloutTask,
    Task,
)
from dynsc.exchange.prompt_encoding import run_encode_task
from dynsc.generators.chunks import sample_chunked_videos
from dynsc.generators.lora.adapters import create_lora_policy, load_adapter
from dynsc.generators.protocol import Generator
from dynsc.rewards.weights import DEFAULT_TERMS
from dynsc.video.clip import Video

SERVER_TIMEOUT_SECONDS = 600.0
"""Seconds for which a worker waits for a reward server that is down."""


class RolloutWorker:
    def __init__(
        self, generators: Callable[[ModelConfig], Generator], artifacts: ArtifactStore, rewards: RewardClient
    ) -> None:
        """`generators` should cache, so that an in-process worker shares the frozen base with the trainer."""
        self._generators, self._artifacts, self._rewards = generators, artifacts, rewards
        self._policies: WeakKeyDictionary[Generator, tuple[PublishedAdapter, nn.Module]] = WeakKeyDictionary()
        self._scoring_executor = ThreadPoolExecutor(1, "dynsc-rollout-scoring")

    def __call__(self, task: Task) -> Result:
        """Run `task` to completion."""
        outcome = self.start_task(task)
        return outcome.result() if isinstance(outcome, Future) else outcome

    def start_task(self, task: Task) -> Result | Future[Result]:
        """Run the part of `task` that needs the device.

        A rollout task returns a future once its videos are decoded: a background thread scores them and
        writes the artifacts. The caller limits the number of pending futures, each of which holds its videos.
        """
        if isinstance(task, DescribeServerTask):
            return DescribeServerResult(**self._rewards.describe_server()._asdict())
        generator = self._generators(task.model)
        if not isinstance(task, RolloutTask):
            return run_encode_task(generator, self._artifacts, task)
        self._check_weights(generator, task)
        latents, videos = self._sample_rollouts(generator, task)
        return self._scoring_executor.submit(self._score_rollouts, task, latents, videos)

    def _check_weights(self, generator: Generator, task: RolloutTask) -> None:
        if task.weights and generator.fingerprint != task.weights:
            raise DynscError(
                f"this worker's copy of '{task.model.path}' has the weight fingerprint "
                f"{generator.fingerprint}; expected the trainer's, {task.weights}"
            )

    def _sample_rollouts(
        self, generator: Generator, task: RolloutTask
    ) -> tuple[Sequence[dict[str, Tensor]], Sequence[Video]]:
        artifacts = self._artifacts
        return sample_chunked_videos(
            generator,
            self._load_policy(generator, task.policy),
            [artifacts.load_tensors(*sample.conditioning) for sample in task.samples],
            artifacts.load_tensors(task.negative),
            [sample.seed for sample in task.samples],
            task.shape,
            task.sampler,
            chunk_count=task.chunk_count,
            guidance_interval=task.guidance_interval,
        )

    def _score_rollouts(
        self, task: RolloutTask, latents: Sequence[dict[str, Tensor]], videos: Sequence[Video]
    ) -> Result:
        artifacts = self._artifacts
        prompts = [sample.prompt for sample in task.samples] if task.terms else None
        terms = dict.fromkeys(task.terms, 0.0) | {DEFAULT_TERMS: 1.0} if task.terms else None
        scores = self._rewards.score(
            videos, embeddings=True, paths=task.keep_latents, prompts=prompts, terms=terms
        )
        items = [
            Rollout(
                score=score,
                latents=artifacts.save_tensors(tensors) if task.keep_latents else None,
                video=artifacts.save_video(video) if task.keep_videos else None,
            )
            for tensors, video, score in zip(latents, videos, scores, strict=True)
        ]
        return RolloutResult(items=tuple(items))

    def _load_policy(self, generator: Generator, policy: PublishedAdapter | None) -> nn.Module:
        if policy is None:
            return generator.transformer
        loaded, module = self._policies.pop(generator, (None, None))
        if module is None or loaded is None or loaded.lora != policy.lora:
            module = create_lora_policy(generator.transformer, policy.lora).requires_grad_(False)
        if loaded != policy:
            load_adapter(module, self._artifacts.load_tensors(policy.adapter))
        self._policies[generator] = policy, module
        return module

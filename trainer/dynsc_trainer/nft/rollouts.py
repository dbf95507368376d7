"""Requesting a stage's rollouts from the workers, and validating and summarizing their scores."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, Literal

from dynsc.config.model import ClipShape, ModelConfig, SamplerConfig
from dynsc.config.nft import NftStage
from dynsc.config.stage import split_into_chunks
from dynsc.errors import DynscError
from dynsc.exchange.messages import (
    EncodeImagesTask,
    EncodePromptsTask,
    EncodeResult,
    PublishedAdapter,
    Rollout,
    RolloutResult,
    RolloutTask,
    SampleSpec,
)
from dynsc.exchange.prompt_encoding import EncodedPrompts, store_images
from dynsc.generators.protocol import Conditioning
from dynsc.prompts import Prompt
from dynsc.results import METRICS, Score
from dynsc_trainer.nft.prompts import RolloutRequest
from dynsc_trainer.worker_pool import PendingTasks, WorkerPool

RolloutPurpose = Literal["train", "baseline", "select", "report"]


def get_sampler(stage: NftStage, purpose: RolloutPurpose) -> tuple[SamplerConfig, int]:
    """Return the sampler and the guidance interval for `purpose`. The report always has exact guidance."""
    if purpose == "report" or (purpose == "select" and not stage.evaluation.select_with_rollout_sampler):
        return stage.evaluation.sampler, 1
    return stage.sampler, stage.guidance_interval


class RolloutCollector:
    def __init__(
        self,
        workers: WorkerPool,
        model: ModelConfig,
        shape: ClipShape,
        stage: NftStage,
        prompts: Sequence[Prompt],
    ) -> None:
        """Have the workers encode `prompts`, which must include those of every later request."""
        self.workers, self._model, self._stage = workers, model, stage
        shape, self.chunk_count = split_into_chunks(shape, stage.chunk_seconds)
        self.chunk_shape = shape
        images = workers.ranks.run_on_main_rank(lambda: store_images(prompts, shape, workers.artifacts))
        self._prompts = EncodedPrompts(prompts, images, model, shape, self._run_encode_task)

    def _run_encode_task(self, task: EncodePromptsTask | EncodeImagesTask) -> EncodeResult:
        result = self.workers.run_task(task)
        assert isinstance(result, EncodeResult)
        return result

    @property
    def conditioning_artifacts(self) -> set[str]:
        """The artifacts that must exist for as long as the collector is used."""
        return set(self._prompts.artifacts.values())

    def load_conditioning(self, prompt: Prompt) -> tuple[Conditioning, Conditioning]:
        """Return the conditioning of `prompt`, and the same with the negative prompt's text."""
        negative = prompt._replace(text=self._model.negative_prompt)
        load_tensors, get_names = self.workers.artifacts.load_tensors, self._prompts.get_artifact_names
        return load_tensors(*get_names(prompt)), load_tensors(*get_names(negative))

    def submit_rollouts(
        self,
        requests: Sequence[RolloutRequest],
        adapter: PublishedAdapter | None,
        purpose: RolloutPurpose,
        *,
        video_count: int = 0,
    ) -> PendingTasks:
        """Queue one task per micro-batch of `requests`.

        Args:
            adapter: None samples the base model.
            purpose: Determines the sampler. Only training rollouts keep their latents.
            video_count: At least this many of the first rollouts keep their video as an artifact.
        """
        samples = [
            SampleSpec(conditioning=self._prompts.get_artifact_names(prompt), seed=seed, prompt=prompt.text)
            for prompt, seed in requests
        ]
        sampler, guidance_interval = get_sampler(self._stage, purpose)
        batch_size = self._stage.micro_batch
        tasks = [
            RolloutTask(
                model=self._model,
                weights=self.workers.weight_fingerprints.get(self._model),
                policy=adapter,
                samples=tuple(samples[start : start + batch_size]),
                negative=self._prompts.negative,
                shape=self.chunk_shape,
                chunk_count=self.chunk_count,
                sampler=sampler,
                guidance_interval=guidance_interval,
                terms=tuple(self._stage.reward.terms),
                keep_latents=purpose == "train",
                keep_videos=start < video_count,
            )
            for start in range(0, len(samples), batch_size)
        ]
        return self.workers.submit_tasks(tasks)

    def collect_rollouts(self, pending: PendingTasks) -> list[Rollout]:
        """Wait for the rollouts. Raises `DynscError` if most failed, or if the server's preset changed."""
        rollouts: list[Rollout] = []
        for result in self.workers.gather_results(pending):
            assert isinstance(result, RolloutResult)
            rollouts += result.items
        self._validate_scores(get_scores(rollouts))
        return rollouts

    def collect_scores(
        self, requests: Sequence[RolloutRequest], adapter: PublishedAdapter | None, purpose: RolloutPurpose
    ) -> list[Score]:
        """Sample `requests`, and return only their scores."""
        return get_scores(self.collect_rollouts(self.submit_rollouts(requests, adapter, purpose)))

    def _validate_scores(self, scores: Sequence[Score]) -> None:
        errors = [score.error for score in scores if score.status == "failed"]
        if len(errors) > len(scores) / 2:
            raise DynscError(f"{len(errors)} of {len(scores)} videos could not be scored: {errors[0]}")
        expected = self.workers.server.fingerprint
        for score in scores:
            if score.status != "failed" and score.preset != expected:
                raise DynscError(f"the reward server's preset changed from {expected} to {score.preset}")


def get_scores(rollouts: Sequence[Rollout]) -> list[Score]:
    return [rollout.score for rollout in rollouts]


def summarize_scores(scores: Sequence[Score], term_names: Iterable[str]) -> dict[str, Any]:
    """Return the log entries for an update's `scores`: means over the videos that have each value."""
    return {
        "reward": compute_mean(score.reward for score in scores),
        "metrics": {name: compute_mean(getattr(score.metrics, name) for score in scores) for name in METRICS},
        "terms": {name: compute_mean(score.rewards.get(name) for score in scores) for name in term_names},
        "no_subjects": compute_mean(score.status == "no_subjects" for score in scores),
        "failed": compute_mean(score.status == "failed" for score in scores),
    }


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None

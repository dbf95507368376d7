"""The trainer's handle on the rollout workers: sharding tasks over ranks, and caching their results."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter
from torch import Tensor

from dynsc.config.model import AdapterConfig, ModelConfig
from dynsc.config.recipe import Recipe, require_suitable_scorer
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.messages import (
    DescribeServerResult,
    DescribeServerTask,
    PublishedAdapter,
    Result,
    RolloutResult,
    RolloutTask,
    Task,
)
from dynsc.exchange.protocol import Exchange
from dynsc.perception.presets import ESTIMATED_VERSION, EXACT_VERSION, require_preset
from dynsc.results import Score
from dynsc.runs.migrations import DOCUMENT_FORMAT
from dynsc.utils.files import write_text
from dynsc_trainer.distributed import RankGroup

RESULT_LIST = TypeAdapter(list[Result])


class RolloutCache:
    """Results of rollout tasks, so that a resumed run samples no video twice.

    Entries are stored among the artifacts that they reference, and are deleted with them.
    """

    def __init__(self, artifacts: ArtifactStore, preset_fingerprint: str) -> None:
        self._artifacts, self._preset_fingerprint = artifacts, preset_fingerprint

    def load_result(self, task: RolloutTask) -> RolloutResult | None:
        path = self._get_path(task)
        result = RolloutResult.model_validate_json(path.read_bytes()) if path.exists() else None
        return result if result and self._is_reusable(result) else None

    def save_result(self, task: RolloutTask, result: RolloutResult) -> None:
        if self._is_reusable(result):
            write_text(self._get_path(task), result.model_dump_json())

    def _get_path(self, task: RolloutTask) -> Path:
        key = f"{DOCUMENT_FORMAT} {self._preset_fingerprint} {task.model_dump_json()}"
        return self._artifacts.get_path(f"{hashlib.sha256(key.encode()).hexdigest()}.json")

    def _is_reusable(self, result: RolloutResult) -> bool:
        """Whether the run's preset scored every video, and all referenced artifacts still exist."""
        return all(
            item.score.status != "failed"
            and item.score.preset == self._preset_fingerprint
            and all(self._artifacts.get_path(name).exists() for name in (item.latents, item.video) if name)
            for item in result.items
        )


@dataclass(frozen=True)
class PendingTasks:
    task_count: int
    """Over all ranks."""
    shard: Sequence[tuple[Task, Result | Future[Result]]]
    """This rank's tasks, each with its cached result or its future."""


class WorkerPool:
    """Either each rank has an exchange with an in-process worker, or only the main rank has one, to Redis.

    The ranks with an exchange shard the tasks, and every rank receives all results.
    """

    def __init__(
        self,
        exchange: Exchange | None,
        artifacts: ArtifactStore,
        ranks: RankGroup,
        weight_fingerprints: Mapping[ModelConfig, str],
    ) -> None:
        """Block until a worker has described its reward server.

        Args:
            exchange: This rank's exchange, if it has one.
            weight_fingerprints: Of each model that the workers load from outside the run directory.
        """
        self.artifacts, self.ranks, self.weight_fingerprints = artifacts, ranks, weight_fingerprints
        self._exchange, self._shard_count = exchange, sum(ranks.all_gather(exchange is not None))
        server = self.run_task(DescribeServerTask())
        assert isinstance(server, DescribeServerResult)
        self.server = server
        self._cache = RolloutCache(artifacts, server.fingerprint)

    def submit_tasks(self, tasks: Sequence[Task]) -> PendingTasks:
        """Queue the uncached tasks of this rank's shard, without blocking."""
        if not self._exchange:
            return PendingTasks(len(tasks), ())
        shard = tasks[self.ranks.rank :: self._shard_count]
        cached = [self._cache.load_result(task) if isinstance(task, RolloutTask) else None for task in shard]
        pairs = list(zip(shard, cached, strict=True))
        futures = iter(self._exchange.submit([task for task, result in pairs if result is None]))
        return PendingTasks(len(tasks), [(task, result or next(futures)) for task, result in pairs])

    def gather_results(self, pending: PendingTasks) -> list[Result]:
        """Block until all ranks' tasks are complete, and return the results in submission order."""
        if self.ranks.world_size == 1:
            return self._wait_for_shard(pending)
        serialized = self.ranks.run_on_all_ranks(
            lambda: RESULT_LIST.dump_python(self._wait_for_shard(pending), mode="json")
        )
        shards, shard_count = [RESULT_LIST.validate_python(each) for each in serialized], self._shard_count
        return [shards[index % shard_count][index // shard_count] for index in range(pending.task_count)]

    def _wait_for_shard(self, pending: PendingTasks) -> list[Result]:
        results = []
        for task, outcome in pending.shard:
            result = outcome.result() if isinstance(outcome, Future) else outcome
            if result is not outcome and isinstance(task, RolloutTask) and isinstance(result, RolloutResult):
                self._cache.save_result(task, result)
            results.append(result)
        return results

    def run_task(self, task: Task) -> Result:
        """Submit one task and wait for its result."""
        return self.gather_results(self.submit_tasks([task]))[0]

    def validate_server(self, recipe: Recipe) -> None:
        """Raise `DynscError` unless the reward server has the recipe's preset, classes and terms."""
        require_preset(
            "the reward server", self.server.fingerprint, str(recipe.preset), recipe.scorer.classes
        )
        require_suitable_scorer(recipe, self.server.calibrated, self.server.term_names)

    def get_server_fingerprints(self, recipe: Recipe) -> dict[str, str]:
        """Return the fingerprints that a run records and verifies on resume.

        The preset's key includes the scoring version, so a run can resume under a release with new rules.
        """
        preset_key = f"preset fingerprint (rules {EXACT_VERSION}.{ESTIMATED_VERSION})"
        has_terms = any(stage.reward.terms for stage in recipe.nft_stages)
        return {preset_key: self.server.fingerprint} | (
            {"reward terms": self.server.terms} if has_terms else {}
        )

    def has_stale_scores(self, scores: Iterable[Score]) -> bool:
        """Return whether any of the stored `scores` has another preset fingerprint than the server."""
        return any(score.preset not in (None, self.server.fingerprint) for score in scores)

    def publish_adapter(self, weights: Mapping[str, Tensor], lora: AdapterConfig) -> PublishedAdapter:
        """Store adapter `weights` as an artifact that tasks can reference."""
        name = self.ranks.run_on_main_rank(lambda: self.artifacts.save_tensors(weights))
        return PublishedAdapter(adapter=name, lora=lora)

    def delete_artifacts(self, keep: Collection[str] = ()) -> None:
        """Delete the cached results, and all artifacts but `keep`. No task may be pending."""
        self.ranks.run_on_main_rank(lambda: self.artifacts.delete_all_except(keep))

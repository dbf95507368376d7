"""The life cycle of an nft stage around its updates: baselines, evaluation, checkpoints and the report."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from dynsc.config.nft import NftStage
from dynsc.generators.lora.adapters import get_adapter_weights, load_adapter
from dynsc.metrics.gain import Comparison
from dynsc.runs.checkpoints import Checkpoint
from dynsc.runs.summary import EarlyStop, StageSummary
from dynsc_trainer.context import StageContext
from dynsc_trainer.nft.evaluation import CheckpointSelector, SelectionState
from dynsc_trainer.nft.previews import save_no_subject_samples
from dynsc_trainer.nft.prompts import PromptSets, RolloutRequest
from dynsc_trainer.nft.report import write_report
from dynsc_trainer.nft.reward_shaping import ConstraintController, NoSubjectsError
from dynsc_trainer.nft.rollouts import RolloutPurpose, get_sampler
from dynsc_trainer.nft.trainer import NftTrainer
from dynsc_trainer.worker_pool import WorkerPool

MAX_NO_SUBJECT_SAMPLES = 8


class NftStageTrainer:
    """Implements `StageTrainer`."""

    def __init__(
        self, context: StageContext, stage: NftStage, prompts: PromptSets, workers: WorkerPool
    ) -> None:
        self._context, self._stage, self._workers = context, stage, workers
        self._trainer = trainer = NftTrainer(context, stage, prompts, workers)
        requests = trainer.prompt_sampler.get_held_out_requests("select")
        self._selector = CheckpointSelector(
            stage, requests, trainer.collector, trainer.reference_adapter, context.directory
        )
        self._last_update = 0

    @property
    def early_stop(self) -> EarlyStop | None:
        return self._selector.early_stop

    def start_stage(self) -> None:
        self._measure_controller_baseline()
        self._measure_evaluation_baseline()

    def _measure_controller_baseline(self) -> None:
        trainer, requests = self._trainer, self._trainer.prompt_sampler.get_baseline_requests()
        scores = trainer.collector.collect_scores(requests, trainer.reference_adapter, "baseline")
        prompts = [request.prompt for request in requests]
        try:
            trainer.controller = ConstraintController.from_baseline(scores, prompts, self._stage.reward)
        except NoSubjectsError as error:
            pairs = zip(requests, scores, strict=True)
            self._save_no_subject_samples([each for each, score in pairs if score.status == "no_subjects"])
            raise NoSubjectsError(f"{error}; see {self._context.directory.no_subject_samples}") from error

    def _save_no_subject_samples(self, requests: list[RolloutRequest]) -> None:
        """The baseline keeps no videos, so a few are sampled again from their seeds."""
        trainer, requests = self._trainer, requests[:MAX_NO_SUBJECT_SAMPLES]
        pending = trainer.collector.submit_rollouts(
            requests, trainer.reference_adapter, "baseline", video_count=len(requests)
        )
        arguments = self._workers.artifacts, requests, trainer.collector.collect_rollouts(pending)
        self._context.ranks.run_on_main_rank(
            lambda: save_no_subject_samples(self._context.directory, *arguments)
        )

    def _measure_evaluation_baseline(self) -> None:
        initial = self._context.initial_policy
        inherited_adapter = initial.adapter if initial.adapter != initial.reference else None
        self._selector.measure_baseline(self._context.read_adapter(inherited_adapter, self._stage.lora))

    def _get_baseline_settings(self) -> dict[str, Any]:
        """The settings that each baseline depends on, and that may change on resume."""
        stage = self._stage

        def describe_rollouts(purpose: RolloutPurpose, video_count: int) -> list[Any]:
            sampler, guidance_interval = get_sampler(stage, purpose)
            return [self._workers.server.fingerprint, sampler.model_dump(), guidance_interval, video_count]

        return {
            "steering": [
                *describe_rollouts("baseline", stage.steering.baseline_videos),
                stage.reward.model_dump(mode="json"),
            ],
            "evaluation": describe_rollouts("select", stage.evaluation.select_videos),
        }

    def train_step(self, update: int) -> dict[str, Any]:
        self._last_update = update
        return self._trainer.train_step(update)

    def get_due_evaluation(self, update: int) -> Callable[[], Comparison] | None:
        if not self.is_evaluation_scheduled(update) and update < self._context.updates:
            return None
        weights = get_adapter_weights(self._trainer.policies.ema_policy)
        return partial(self._selector.evaluate_checkpoint, update, weights)

    def is_evaluation_scheduled(self, update: int) -> bool:
        return update % self._stage.evaluation.every == 0

    def describe_row(self, row: dict[str, Any]) -> str:
        best_gain = self._selector.state.best_gain
        return f"reward {row['reward']:.2f}" + ("" if best_gain is None else f", best gain {best_gain:+.0%}")

    def state_dict(self) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
        policies = self._trainer.policies
        tensors = {
            "engine": self._trainer.optimizer.state_dict(),
            "old": get_adapter_weights(policies.old_policy),
            "sampler": get_adapter_weights(policies.behavior_policy) if self._stage.lag else {},
            "average": get_adapter_weights(policies.ema_policy),
            "best": self._selector.best_weights,
        }
        return tensors, {
            "steerer": self._trainer.controller.model_dump(),
            "selection": self._selector.state.model_dump(),
            "baseline_settings": self._get_baseline_settings(),
        }

    def load_checkpoint(self, checkpoint: Checkpoint) -> bool:
        trainer, policies, tensors = self._trainer, self._trainer.policies, checkpoint.tensors
        trainer.optimizer.load_state_dict(tensors["engine"], checkpoint.update)
        load_adapter(policies.old_policy, tensors["old"])
        load_adapter(policies.behavior_policy, (self._stage.lag and tensors.get("sampler")) or tensors["old"])
        load_adapter(policies.ema_policy, checkpoint.policy_weights)
        trainer.controller = ConstraintController.model_validate(checkpoint.state["steerer"])
        self._selector.state = SelectionState.model_validate(checkpoint.state["selection"])
        self._selector.best_weights = tensors.get("best", {})
        self._last_update = checkpoint.update

        stored, current = checkpoint.state["baseline_settings"], self._get_baseline_settings()
        if stored.get("steering") != current["steering"]:
            self._measure_controller_baseline()
        if stored.get("evaluation") != current["evaluation"]:
            self._measure_evaluation_baseline()
        else:
            self._selector.export_best_adapter()
        return stored != current

    def finish_stage(self) -> StageSummary:
        """Report the best valid checkpoint, or else the last one."""
        trainer, selector = self._trainer, self._selector
        trainer.close()
        is_selected = bool(selector.best_weights)
        weights = selector.best_weights or get_adapter_weights(trainer.policies.ema_policy)
        summary = write_report(
            self._stage,
            trainer.prompt_sampler.get_held_out_requests("report"),
            trainer.collector,
            trainer.reference_adapter,
            self._workers.publish_adapter(weights, self._stage.lora),
            self._context.directory,
            is_selected=is_selected,
        )
        summary.update = selector.state.best_update if is_selected else self._last_update
        return summary

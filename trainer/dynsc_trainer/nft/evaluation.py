"""Checkpoint selection and early stopping, on the held-out `select` prompts."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel
from torch import Tensor

from dynsc.config.nft import NftStage
from dynsc.exchange.messages import PublishedAdapter
from dynsc.generators.lora.adapters import save_adapter
from dynsc.generators.lora.metadata import AdapterMetadata
from dynsc.metrics.gain import Comparison, compare_scores
from dynsc.results import Score
from dynsc.runs.layout import StageDirectory
from dynsc.runs.summary import EarlyStop
from dynsc_trainer.nft.collapse import list_collapse_signs
from dynsc_trainer.nft.prompts import RolloutRequest
from dynsc_trainer.nft.rollouts import RolloutCollector

MAX_COLLAPSED_EVALUATIONS = 2


class SelectionState(BaseModel):
    """The field names are the keys in a checkpoint."""

    base: list[Score] = []
    """The reference policy's scores."""
    best_update: int | None = None
    best_gain: float | None = None
    best_is_safe: bool = False
    stalled: int = 0
    """Consecutive evaluations without a better valid gain."""
    collapsed: int = 0
    """Consecutive evaluations with a sign of collapse."""
    stop: EarlyStop | None = None


class CheckpointSelector:
    def __init__(
        self,
        stage: NftStage,
        requests: Sequence[RolloutRequest],
        collector: RolloutCollector,
        reference_adapter: PublishedAdapter | None,
        directory: StageDirectory,
    ) -> None:
        self._stage, self._requests, self._collector = stage, requests, collector
        self._reference_adapter, self._directory, self._workers = (
            reference_adapter,
            directory,
            collector.workers,
        )
        self.state = SelectionState()
        self.best_weights: dict[str, Tensor] = {}

    def _collect_scores(self, adapter: PublishedAdapter | None) -> list[Score]:
        return self._collector.collect_scores(self._requests, adapter, "select")

    @property
    def early_stop(self) -> EarlyStop | None:
        state, max_stalled = self.state, self._stage.evaluation.patience
        if state.stop and state.stop.kind == "collapsed":
            return state.stop
        if max_stalled and state.stalled >= max_stalled:
            return EarlyStop(kind="stalled", reason=f"no better valid gain in {state.stalled} evaluations")
        return None

    def measure_baseline(self, initial_weights: Mapping[str, Tensor] | None) -> None:
        """Score the reference policy, and evaluate the initial and the best adapter against those scores.

        Args:
            initial_weights: Evaluated as update 0. None if the stage starts from the reference policy.
        """
        previous, best_weights = self.state, self.best_weights
        self.state, self.best_weights = SelectionState(base=self._collect_scores(self._reference_adapter)), {}
        if initial_weights:
            self.evaluate_checkpoint(0, initial_weights)
        if previous.best_update:
            self.evaluate_checkpoint(previous.best_update, best_weights)
        counters = {name: getattr(previous, name) for name in ("stalled", "collapsed", "stop")}
        self.state = self.state.model_copy(update=counters)
        self.export_best_adapter()

    def evaluate_checkpoint(self, update: int, weights: Mapping[str, Tensor]) -> Comparison:
        """Evaluate adapter `weights`, keep them if they have the best valid gain, and update `early_stop`."""
        state, adapter = self.state, self._workers.publish_adapter(weights, self._stage.lora)
        comparison = compare_scores(state.base, self._collect_scores(adapter))
        key, collapse_signs = comparison.get_selection_key(), list_collapse_signs(comparison)
        state.stalled += 1
        if key and (state.best_gain is None or key > (state.best_is_safe, state.best_gain)):
            state.best_is_safe, state.best_gain = key
            state.best_update, state.stalled = update, 0
            self.best_weights = {
                name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()
            }
            self.export_best_adapter()
        state.collapsed = state.collapsed + 1 if collapse_signs else 0
        if state.collapsed >= MAX_COLLAPSED_EVALUATIONS:
            advice = "lower optimizer.learning_rate, or raise objective.reference_weight"
            state.stop = EarlyStop(kind="collapsed", reason=f"{', '.join(collapse_signs)}; {advice}")
        return comparison

    def export_best_adapter(self) -> None:
        """Write the best adapter. Without one, delete any file that postdates the resumed checkpoint."""
        path, weights = self._directory.adapter, self.best_weights
        metadata = AdapterMetadata(sampler=self._stage.evaluation.sampler)
        self._workers.ranks.run_on_main_rank(
            lambda: (
                save_adapter(path, weights, self._stage.lora, metadata)
                if weights
                else path.unlink(missing_ok=True)
            )
        )

"""The recipe: a model, a scorer, and the stages that train the model."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from dynsc.config.model import AdapterConfig, ModelConfig
from dynsc.config.nft import NftStage
from dynsc.config.sft import SftStage
from dynsc.config.stage import VideoSize
from dynsc.errors import DynscError
from dynsc.rewards.weights import VIDEOALIGN_TERMS
from dynsc.utils.hashing import derive_seed
from dynsc.utils.schema import StrictModel

AnyStage = NftStage | SftStage


def format_default_stage_name(kind: str, clip_seconds: float) -> str:
    return f"{kind}-{clip_seconds:g}s"


def get_stage_name(stage: AnyStage) -> str:
    return stage.name or format_default_stage_name(stage.kind, stage.clip_seconds)


MODEL_TERM_KEYS = {"prompt_match": "scorer.clip", **dict.fromkeys(VIDEOALIGN_TERMS, "scorer.videoalign")}


class ScorerConfig(StrictModel):
    """The options of the reward server, besides its preset."""

    classes: tuple[str, ...] = Field(
        (), description="The detector classes that count as subjects; by default the preset's."
    )
    functions: dict[str, str] = Field(
        {}, description="Your own [reward terms](rewards.md), as in `{mine: rewards.py:score}`."
    )
    clip: str | None = Field(None, description="The open_clip `ARCH/WEIGHTS` of the `prompt_match` term.")
    videoalign: str | None = Field(
        None, description="The checkpoint directory of the [`videoalign` terms](metrics.md#videoalign)."
    )

    @property
    def model_term_names(self) -> list[str]:
        """The terms that `clip` and `videoalign` add."""
        return [*(["prompt_match"] if self.clip else []), *(VIDEOALIGN_TERMS if self.videoalign else ())]

    @field_validator("functions")
    @classmethod
    def _normalize_term_names(cls, functions: dict[str, str]) -> dict[str, str]:
        normalized = {name.strip().lower(): location for name, location in functions.items()}
        if len(normalized) < len(functions):
            raise ValueError(f"term names ignore case, so {', '.join(functions)} are not distinct")
        return normalized


class Recipe(StrictModel):
    seed: int = Field(0, description="Every random draw derives from this seed.")
    updates: int = Field(
        75,
        gt=0,
        description="Optimizer steps of a stage that sets none. As an override it applies to all stages.",
    )
    model: ModelConfig
    start_lora: str | None = Field(None, description="An [existing LoRA](adapters.md) to initialize from.")
    video: VideoSize
    scorer: ScorerConfig = ScorerConfig()
    zero: Literal[1, 2] = Field(2, description="DeepSpeed's ZeRO stage, with several ranks.")
    allow_uncalibrated_preset: bool = Field(
        False, description="Train even if the preset is not calibrated for its detector and embedder."
    )
    stages: tuple[Annotated[AnyStage, Field(discriminator="kind")], ...] = Field(
        min_length=1, max_length=64, description="Stages of kind `nft` or `sft`, which run in order."
    )

    @property
    def nft_stages(self) -> list[NftStage]:
        return [stage for stage in self.stages if isinstance(stage, NftStage)]

    @property
    def preset(self) -> str | None:
        """The preset that scores the rollouts. None without an nft stage."""
        return next((stage.preset for stage in self.nft_stages), None)

    @property
    def total_updates(self) -> int:
        return sum(map(self.get_update_count, self.stages))

    def get_stage(self, name: str | None) -> AnyStage:
        """Return the stage called `name`, or the last stage for None."""
        stages = {get_stage_name(stage): stage for stage in self.stages}
        if name and name not in stages:
            raise DynscError(f"the recipe has no stage '{name}'; it has {', '.join(stages)}")
        return stages[name] if name else self.stages[-1]

    def get_update_count(self, stage: AnyStage) -> int:
        return stage.updates or self.updates

    def get_stage_seed(self, stage: AnyStage) -> int:
        index = self.stages.index(stage)
        return derive_seed(self.seed, "stage", index) if index else self.seed

    def get_parent_stage(self, stage: AnyStage) -> AnyStage | None:
        """Return the stage whose result initializes `stage`, or None if the recipe's model does."""
        earlier_stages = self.stages[: self.stages.index(stage)]
        parents = {"base": None, "previous": earlier_stages[-1] if earlier_stages else None}
        parents |= {get_stage_name(each): each for each in earlier_stages}
        if stage.start not in parents:
            raise ValueError(
                f"{get_stage_name(stage)} can't start from '{stage.start}'; choose {', '.join(parents)}"
            )
        return parents[stage.start]

    def list_shorter_stages(self, stage: AnyStage) -> list[NftStage]:
        """Return the latest earlier nft stage at each shorter clip length, shortest first."""
        by_length = {
            each.clip_seconds: each
            for each in self.stages[: self.stages.index(stage)]
            if isinstance(each, NftStage) and each.clip_seconds < stage.clip_seconds
        }
        return [by_length[seconds] for seconds in sorted(by_length)]

    @model_validator(mode="after")
    def _validate_stages(self) -> Self:
        used_names = ["base", "previous"]
        for stage in self.stages:
            name = get_stage_name(stage)
            if name in used_names:
                raise ValueError(f"the stage name '{name}' is taken; give each stage a unique name")
            used_names.append(name)
            if isinstance(stage, NftStage) and stage.preset != self.preset:
                raise ValueError(f"all stages must share one preset, not {self.preset} and {stage.preset}")
            parent = self.get_parent_stage(stage)
            if parent and parent.lora and stage.lora and not _can_contain(stage.lora, parent.lora):
                raise ValueError(
                    f"{name} continues the adapter of {get_stage_name(parent)}, "
                    "so its lora needs at least that adapter's rank and targets"
                )
        return self

    @model_validator(mode="after")
    def _reject_unused_terms(self) -> Self:
        """A term without a weight would be loaded and then have no effect on training."""
        weighted_names = {name for stage in self.nft_stages for name in stage.reward.terms}
        if not weighted_names.isdisjoint(VIDEOALIGN_TERMS):  # one model computes them all
            weighted_names.update(VIDEOALIGN_TERMS)
        for name in (*self.scorer.functions, *self.scorer.model_term_names):
            if name not in weighted_names:
                raise ValueError(
                    f"scorer defines the term '{name}', but no stage weights it; "
                    f"set stages.nft.reward.terms.{name}"
                )
        return self


def _can_contain(lora: AdapterConfig, inner: AdapterConfig) -> bool:
    return lora.rank >= inner.rank and set(lora.targets) >= set(inner.targets)


def require_suitable_scorer(recipe: Recipe, is_calibrated: bool, term_names: Collection[str]) -> None:
    """Raise `DynscError` for an uncalibrated preset, or a reward term that is not in `term_names`."""
    if not (is_calibrated or recipe.allow_uncalibrated_preset):
        raise DynscError(
            f"the preset {recipe.preset} is not calibrated for its detector and embedder, so its reward may "
            "be wrong; use detr or a preset file from dynsc validate, or set allow_uncalibrated_preset=true"
        )
    for stage in recipe.nft_stages:
        for name in stage.reward.terms:
            if name not in term_names:
                key = MODEL_TERM_KEYS.get(name, f"scorer.functions.{name}")
                raise DynscError(
                    f"stage {get_stage_name(stage)}: reward.terms: no term '{name}'; known: "
                    f"{', '.join(term_names)}; define it with {key}, and start any separate server with "
                    "dynsc serve --recipe"
                )

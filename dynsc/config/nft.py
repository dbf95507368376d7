"""The keys of an nft stage. Defaults are the published ones of DiffusionNFT and DynSC, where they exist."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from dynsc.config.model import AdapterConfig, SamplerConfig
from dynsc.config.stage import StageConfig
from dynsc.results import Cost
from dynsc.rewards.consistency import COSTS
from dynsc.rewards.weights import TermError, parse_weights
from dynsc.utils.schema import StrictModel


class PromptFiles(StrictModel):
    train: str = Field(description="The training [prompt list](prompts.md).")
    select: str = Field(description="Held-out prompts for checkpoint selection.")
    report: str = Field(description="Held-out prompts for the final report.")


class EvaluationConfig(StrictModel):
    every: int = Field(10, gt=0, description="Updates between evaluations on the `select` prompts.")
    select_videos: int = Field(100, ge=2, description="Videos in each of those evaluations.")
    report_videos: int = Field(100, ge=2, description="Videos in the report; a valid gain needs 100.")
    average: float = Field(
        0.0, ge=0, lt=1, description="EMA decay of the evaluated and exported adapter; 0 disables the EMA."
    )
    patience: int | None = Field(
        None, gt=0, description="Stop after this many consecutive evaluations without a better valid gain."
    )
    select_with_rollout_sampler: bool = Field(
        False, description="Select checkpoints with the cheaper rollout sampler. The report never uses it."
    )
    sampler: SamplerConfig = SamplerConfig()
    """`NftStage` fills in each omitted key from the rollout sampler."""


class ObjectiveConfig(StrictModel):
    mix: float = Field(
        1.0, gt=0, description="DiffusionNFT's beta, which scales the implicit policies' offset from the old."
    )
    reference_weight: float = Field(
        1e-4, ge=0, description="Weight of the policy divergence: the MSE to the reference's prediction."
    )
    drift_limit: float | None = Field(
        0.06, gt=0, description="The policy divergence above which a quadratic penalty applies."
    )
    divergence_penalty_weight: float = Field(0.15, ge=0, description="Weight of that penalty.")
    advantage_clip: float = Field(5.0, gt=0, description="Advantages are clipped to this magnitude.")
    timesteps: int = Field(9, gt=0, description="Trained timesteps per video.")
    chunks: int = Field(1, gt=0, description="Trained chunks per group, with `chunk_seconds`.")
    extremes: int | None = Field(
        None, gt=0, description="Train only on this many best and this many worst videos of each group."
    )
    no_subject_penalty: float = Field(
        3.5, ge=0, description="A video without subjects gets at most the negative of this as its advantage."
    )
    local_credit: float = Field(
        0.0, ge=0, lt=1, description="Weight of the per-latent-cell advantage against the per-video one."
    )
    local_credit_seconds: float = Field(
        0.7, gt=0, description="Temporal standard deviation of the heatmaps behind that advantage."
    )
    presence_bias: float = Field(
        0.12, description="Local advantage for subject presence, so that removing subjects is not rewarded."
    )
    skip_noisiest: int = Field(0, ge=0, description="The sampler's first timesteps that are never trained.")
    old_decay_rate: float = Field(0.001, ge=0, description="Growth per update of the old policy's EMA decay.")
    old_decay_max: float = Field(0.5, ge=0, lt=1, description="Upper bound of that decay.")

    @property
    def needs_reference(self) -> bool:
        return bool(self.reference_weight or self.drift_limit)


class RewardConfig(StrictModel):
    costs: tuple[Cost, ...] = Field(COSTS, min_length=1, description="The consistency costs to train on.")
    terms: dict[str, float] = Field(
        {}, description="Weights of further [reward terms](rewards.md), as in `{prompt_match: 0.5}`."
    )
    log_compression: float = Field(
        3.0,
        gt=0,
        description="k in log(1 + k c) / log(1 + k), which keeps a few large costs c from dominating.",
    )

    @field_validator("terms")
    @classmethod
    def _normalize_term_names(cls, terms: dict[str, float]) -> dict[str, float]:
        try:
            return parse_weights(terms) if terms else {}
        except TermError as error:
            raise ValueError(error) from error


class SteeringConfig(StrictModel):
    """The PI controller that holds each guard at the base model's mean."""

    strength: float = Field(0.7, ge=0, description="The controller's proportional gain; 0 disables it.")
    tolerance: float = Field(0.02, ge=0, description="Deadband of the relative constraint error.")
    memory: float = Field(0.65, ge=0, lt=1, description="EMA decay of the measured constraint error.")
    persistence: float = Field(0.04, ge=0, description="The integral gain, per update.")
    local_gain: float = Field(
        8.0, ge=0, description="Gain from the `subjects` control signal to the local presence advantage."
    )
    baseline_videos: int = Field(
        128, ge=2, description="Base-model rollouts that set the constraint targets and the cost scales."
    )


def _get_explicit_keys(config: Any) -> Any:
    return config.model_dump(exclude_unset=True) if isinstance(config, BaseModel) else config


class NftStage(StageConfig):
    kind: Literal["nft"]
    preset: str = Field("detr", description="The preset that scores the rollouts.")
    prompts: PromptFiles
    chunk_seconds: float | None = Field(
        None,
        gt=0,
        description="Sample each clip in [chunks](curriculum.md#long-video-by-chunks) of this length.",
    )
    groups: int = Field(4, gt=0, description="Prompts per update.")
    group_size: int = Field(8, ge=2, description="Videos per prompt.")
    micro_batch: int = Field(1, gt=0, description="Videos per model call, in sampling and in training.")
    lag: Literal[0, 1] = Field(0, description="Policy lag; at 1, the next rollouts overlap this update.")
    preview_every: int = Field(
        5, ge=0, description="Updates between saved best and worst rollouts, from the first; 0 saves none."
    )
    sampler: SamplerConfig = SamplerConfig()
    guidance_interval: int = Field(
        1, gt=0, description="Rollouts run the negative forward every this many steps, and reuse it between."
    )
    lora: AdapterConfig = AdapterConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    reward: RewardConfig = RewardConfig()
    steering: SteeringConfig = SteeringConfig()
    evaluation: EvaluationConfig = EvaluationConfig()

    @property
    def trained_group_size(self) -> int:
        """The number of videos per group that enter the loss."""
        return min(self.group_size, 2 * (self.objective.extremes or self.group_size))

    @model_validator(mode="before")
    @classmethod
    def _inherit_evaluation_sampler(cls, data: Any) -> Any:
        """A value of the wrong type is passed through, so that field validation reports it."""
        if not isinstance(data, dict):
            return data
        evaluation = _get_explicit_keys(data.get("evaluation", {}))
        if not isinstance(evaluation, dict):
            return data
        sampler, overrides = (_get_explicit_keys(each.get("sampler", {})) for each in (data, evaluation))
        if not (isinstance(sampler, dict) and isinstance(overrides, dict)):
            return data
        try:
            inherited = SamplerConfig.model_validate(sampler).model_dump()
        except ValidationError:
            return data
        return data | {"evaluation": evaluation | {"sampler": inherited | overrides}}

    @model_validator(mode="after")
    def _validate_timestep_count(self) -> Self:
        available_count = max(self.sampler.steps - self.objective.skip_noisiest, 0)
        if self.objective.timesteps > available_count:
            raise ValueError(
                f"objective.timesteps is {self.objective.timesteps}; expected at most {available_count}, "
                "which is sampler.steps minus objective.skip_noisiest"
            )
        return self

    @model_validator(mode="after")
    def _validate_local_credit(self) -> Self:
        if self.objective.local_credit and "sr" not in self.reward.costs:
            raise ValueError(
                "objective.local_credit trains on events, so set it to 0 or add sr to reward.costs"
            )
        return self

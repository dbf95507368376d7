"""The GPU memory and the disk space of a stage."""

__lazy_modules__ = ["torch"]

from dataclasses import dataclass

import torch

from dynsc.config.model import ClipShape
from dynsc.config.nft import NftStage
from dynsc.config.recipe import AnyStage, Recipe
from dynsc.config.sft import SftStage
from dynsc.generators.architecture import Architecture
from dynsc.runs.checkpoints import MAX_CHECKPOINT_COUNT
from dynsc.runs.rollout_previews import MAX_PREVIEW_BYTES
from dynsc_trainer.planning.costs import ClipCosts
from dynsc_trainer.planning.workload import count_guidance_passes, get_call_shape

BYTES_PER_GPU_GB = 2**30
"""GPUs are sold by binary size: an 80 GB H100 has about 85e9 bytes."""
FRAGMENTATION = 0.1
RESERVED_GB = 2
"""For the CUDA context and the scorer."""
FSDP_WHOLE_BLOCKS = 3
"""The current and the prefetched block, and one block's gradient."""
LOSSLESS_VIDEO_RATIO = 0.32
"""The size of a stored video relative to its raw frames, measured on a sample of Wan 1.3B."""


def get_gpu_memory_bytes(device: "torch.device") -> int:
    """Return the total memory of `device`, or 0 if it is not a CUDA device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


@dataclass(frozen=True)
class StageResources:
    recipe: Recipe
    stage: AnyStage
    model: Architecture
    gpu_bytes: float
    """Determines whether attention outputs are stored or recomputed."""
    gpu_count: int = 1

    @property
    def is_float32(self) -> bool:
        """Whether the transformer's weights are float32."""
        return self.recipe.model.dtype == "float32" or not self.stage.lora

    def get_costs(self, shape: ClipShape) -> ClipCosts:
        stage = self.stage
        return ClipCosts(
            self.model, shape, stage.lora, self.is_float32, stage.gradient_checkpointing, self.gpu_bytes
        )

    def get_clip_costs(self, seconds: float) -> ClipCosts:
        """Return the costs of the model calls for a clip of `seconds`, which may be on its chunks."""
        return self.get_costs(get_call_shape(self.recipe.video, self.stage, seconds)[0])

    @property
    def weight_bytes(self) -> float:
        """Of the transformer and the VAE, which stay on the GPU."""
        return (4 if self.is_float32 else 2) * self.model.parameters + 4 * self.model.vae.parameters

    @property
    def _shard_count(self) -> int:
        return self.gpu_count if self.stage.fsdp else 1

    @property
    def _training_weight_bytes(self) -> float:
        """Under FSDP a GPU holds its shard of the transformer, and `FSDP_WHOLE_BLOCKS` unsharded blocks."""
        fraction = min(1, 1 / self._shard_count + FSDP_WHOLE_BLOCKS / self.model.layers)
        vae_bytes = 4 * self.model.vae.parameters
        return fraction * (self.weight_bytes - vae_bytes) + vae_bytes

    @property
    def text_encoder_bytes(self) -> float:
        return (4 if self.recipe.model.dtype == "float32" else 2) * self.model.text_encoder_parameters

    @property
    def fits(self) -> bool:
        return self._can_hold(max(self.estimate_memory().values()))

    @property
    def offloads_activations(self) -> bool:
        """Whether an sft stage moves its checkpointed activations to the host, as they would not fit."""
        stage = self.stage
        if not (isinstance(stage, SftStage) and stage.gradient_checkpointing):
            return False
        training_bytes = self._estimate_sft(stage, is_offloaded=False)["training"]
        return not self._can_hold(training_bytes)

    def _can_hold(self, tensor_bytes: float) -> bool:
        return tensor_bytes * (1 + FRAGMENTATION) / 1e9 + RESERVED_GB <= self.gpu_bytes / BYTES_PER_GPU_GB

    def estimate_memory(self) -> dict[str, float]:
        """Return the peak bytes of each part of an update, with the weights and the optimizer's state."""
        if isinstance(self.stage, NftStage):
            return self._estimate_nft(self.stage)
        parts = self._estimate_sft(self.stage, is_offloaded=self.offloads_activations)
        return parts | ({"loading": self.weight_bytes} if self._shard_count > 1 else {})

    def _estimate_nft(self, stage: NftStage) -> dict[str, float]:
        costs, batch_size = self.get_clip_costs(stage.clip_seconds), stage.micro_batch
        # The current adapter, its gradient and two moments; the old, EMA and worker's adapters; one per lag.
        state_bytes = 4 * (7 + stage.lag) * costs.trained_parameters
        trained_size = min(batch_size, stage.trained_group_size * stage.objective.timesteps)
        decoding_bytes = costs.estimate_vae_bytes(batch_size, decoding=True)
        rollout_bytes = max(costs.estimate_sampling_bytes(batch_size), decoding_bytes)
        activation_bytes = costs.estimate_training_bytes(trained_size, count_guidance_passes(stage.sampler))
        return {
            "rollouts": self.weight_bytes + state_bytes + rollout_bytes,
            "training": self._training_weight_bytes + state_bytes + activation_bytes / stage.context_parallel,
        }

    def _estimate_sft(self, stage: SftStage, *, is_offloaded: bool) -> dict[str, float]:
        encoding_bytes, training_bytes = [], []
        # A gradient and two moments, and either the adapter or autocast's bfloat16 copy of the weights.
        bytes_per_parameter = 16 if stage.lora else 14 / self._shard_count
        for seconds in stage.lengths:
            costs = self.get_clip_costs(seconds)
            batch_size = stage.get_micro_batch_size(self.recipe.video, seconds)
            resident_bytes = self._training_weight_bytes + bytes_per_parameter * costs.trained_parameters
            activation_bytes = costs.estimate_training_bytes(batch_size, is_offloaded=is_offloaded)
            encoding_bytes.append(resident_bytes + costs.estimate_vae_bytes(batch_size, decoding=False))
            training_bytes.append(resident_bytes + activation_bytes / stage.context_parallel)
        return {"encoding": max(encoding_bytes), "training": max(training_bytes)}

    def estimate_disk(self) -> dict[str, float]:
        """Return the bytes that the stage leaves in the run directory, and its largest `temporary` files."""
        stage, costs = self.stage, self.get_clip_costs(self.stage.clip_seconds)
        trained_bytes = 4 * costs.trained_parameters
        # The weights and two moments. An nft stage adds the old, EMA and best adapters, and one per lag.
        checkpoint_bytes = trained_bytes * (6 + stage.lag if isinstance(stage, NftStage) else 3)
        report_bytes = preview_bytes = 0.0
        if isinstance(stage, NftStage):
            shape = self.recipe.video.get_clip_shape(stage.clip_seconds)
            video_bytes = LOSSLESS_VIDEO_RATIO * 3 * shape.frames * shape.height * shape.width
            report_bytes = 2 * stage.evaluation.report_videos * video_bytes
            if stage.preview_every:
                preview_count = 1 + self.recipe.get_update_count(stage) // stage.preview_every
                preview_bytes = min(2 * preview_count * video_bytes, max(MAX_PREVIEW_BYTES, 4 * video_bytes))
        return {
            "checkpoints": MAX_CHECKPOINT_COUNT * checkpoint_bytes,
            "weights": trained_bytes if stage.lora else self.weight_bytes + self.text_encoder_bytes,
            "videos": report_bytes + preview_bytes,
            # A checkpoint is written before the oldest is deleted, and report videos are first artifacts.
            "temporary": max(checkpoint_bytes, report_bytes),
        }

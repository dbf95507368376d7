"""The FLOPs, bytes and H100 seconds of each model call on one clip."""

from dataclasses import dataclass

from dynsc.config.model import AdapterConfig, ClipShape
from dynsc.generators.architecture import Architecture, can_save_attention

# FLOP/s and a ratio, fitted to the figures for Wan on an H100 in docs/performance.md.
MATRIX_RATE = 202e12
ATTENTION_RATE = 537e12
VAE_RATE = 83e12
VAE_WORKSPACE = 1.2
# These two are assumed, not measured.
FLOAT32_SLOWDOWN = 8
FLOAT32_GROWTH = 1.7


@dataclass(frozen=True)
class Flops:
    """FLOP counts, separated by the rate at which they run."""

    matrix: float = 0
    attention: float = 0
    vae: float = 0

    def __add__(self, other: "Flops") -> "Flops":
        return Flops(self.matrix + other.matrix, self.attention + other.attention, self.vae + other.vae)

    def __rmul__(self, factor: float) -> "Flops":
        return Flops(factor * self.matrix, factor * self.attention, factor * self.vae)

    @property
    def total(self) -> float:
        return self.matrix + self.attention + self.vae

    def estimate_seconds(self, is_float32: bool) -> float:
        transformer = self.matrix / MATRIX_RATE + self.attention / ATTENTION_RATE
        return transformer * (FLOAT32_SLOWDOWN if is_float32 else 1) + self.vae / VAE_RATE


@dataclass(frozen=True)
class ClipCosts:
    """The costs for one clip of `shape`. `lora` is None if all weights are trained."""

    model: Architecture
    shape: ClipShape
    lora: AdapterConfig | None
    is_float32: bool
    checkpointing: bool
    gpu_bytes: float

    @property
    def tokens(self) -> int:
        return self.model.geometry.count_tokens(self.shape)

    @property
    def forward(self) -> Flops:
        model, block, video, text = self.model, self.model.block, self.tokens, self.model.text_tokens
        weights = model.width * (block.square_matrices * model.width + block.ffn_matrices * model.ffn_width)
        if block.attention == "joint":
            products, pairs = (video + text) * weights, (video + text) ** 2
        else:
            products = video * weights + text * 2 * model.width**2
            pairs = video * text + (video**2 if block.attention == "dense" else 0)
        return model.layers * Flops(matrix=2 * products, attention=4 * pairs * model.width)

    @property
    def backward(self) -> Flops:
        """A frozen matrix needs no weight gradient, and fused attention recomputes its scores."""
        forward = self.forward
        gradients = Flops(matrix=(1 if self.lora else 2) * forward.matrix, attention=2.5 * forward.attention)
        if not self.checkpointing:
            return gradients
        return gradients + forward + -1 * self._saved_attention

    @property
    def saves_attention(self) -> bool:
        """Whether checkpointing stores the outputs of self-attention, by the trainer's own rule."""
        element_bytes = 4 if self.is_float32 else 2
        weight_bytes = element_bytes * self.model.parameters
        state_bytes = weight_bytes + 16 * self.trained_parameters if self.lora else 4 * weight_bytes
        block_input_bytes = self._block_count * self._activation_count * element_bytes
        has_room = can_save_attention(block_input_bytes, state_bytes, self.gpu_bytes)
        return self.checkpointing and self.model.block.attention != "linear" and has_room

    @property
    def _saved_attention(self) -> Flops:
        model = self.model
        tokens = self.tokens + (model.text_tokens if model.block.attention == "joint" else 0)
        return Flops(attention=self.saves_attention * model.layers * 4 * tokens**2 * model.width)

    @property
    def encode(self) -> Flops:
        return Flops(vae=self.model.vae.encode_flops * self.shape.frames * self._area)

    @property
    def decode(self) -> Flops:
        return Flops(vae=self.model.vae.decode_flops * self.shape.frames * self._area)

    @property
    def trained_parameters(self) -> float:
        """Assumes square layers, and that a target is in each attention unless it names one."""
        if not self.lora:
            return self.model.parameters
        attentions = 1 if self.model.block.attention == "joint" else 2
        layers_per_block = sum(1 if target.startswith("attn") else attentions for target in self.lora.targets)
        return self._block_count * layers_per_block * 2 * self.lora.rank * self.model.width

    def estimate_sampling_bytes(self, clip_count: int) -> float:
        return (
            clip_count
            * self._activation_count
            * self.model.block.sampling_bytes
            * (2 if self.is_float32 else 1)
        )

    def estimate_training_bytes(
        self, clip_count: int, forward_count: int = 1, *, is_offloaded: bool = False
    ) -> float:
        """Return the peak activation bytes of `forward_count` forwards and their one backward.

        With `is_offloaded`, the device holds the checkpointed input of only one block at a time.
        """
        block, block_count = self.model.block, forward_count * self.model.layers
        growth, element_bytes = (FLOAT32_GROWTH, 4) if self.is_float32 else (1, 2)
        if self.checkpointing:
            stored_count = (1 if is_offloaded else block_count) + block_count * self.saves_attention
            bytes_per_activation = growth * block.training_bytes + stored_count * element_bytes
        else:
            bytes_per_activation = growth * (block.training_bytes + (block_count - 1) * block.saved_bytes)
        return clip_count * self._activation_count * bytes_per_activation

    def estimate_vae_bytes(self, clip_count: int, *, decoding: bool) -> float:
        vae = self.model.vae
        per_pixel = vae.decode_bytes if decoding else vae.encode_bytes
        batch_size = min(clip_count, vae.get_batch_size(self.shape.frames, self._area))
        return VAE_WORKSPACE * batch_size * vae.count_live_pixels(self.shape.frames, self._area) * per_pixel

    @property
    def _block_count(self) -> int:
        """Over all experts, of which a forward runs one."""
        return self.model.layers * self.model.expert_count

    @property
    def _area(self) -> int:
        return self.shape.height * self.shape.width

    @property
    def _activation_count(self) -> int:
        return self.tokens * self.model.width

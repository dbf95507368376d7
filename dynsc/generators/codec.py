"""The built-in generator's VAE: Wan's geometry and interface, at a cost that suits a CPU.

The first frame and each following group of four are coded independently, so temporal consistency comes
from the transformer alone. The decoder blends one color per patch over a learned background with a
per-pixel mask, which keeps edges sharp.
"""

from collections.abc import Sequence

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import Tensor, nn
from torch.nn import functional

FRAMES_PER_LATENT = 4
PATCH_SIZE = 4
MASK_GAIN = 4


class _ResidualBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.SiLU(), _create_conv(width, width), nn.SiLU(), _create_conv(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def _create_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride=stride, padding=1)


class ClipCodec(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(
        self,
        z_dim: int = 8,
        fine: int = 64,
        coarse: int = 96,
        latents_mean: Sequence[float] = (),
        latents_std: Sequence[float] = (),
        scale_factor_temporal: int = FRAMES_PER_LATENT,
        scale_factor_spatial: int = 2 * PATCH_SIZE,
    ) -> None:
        super().__init__()
        self.background = nn.Parameter(torch.full((3, 1, 1), -0.8))
        self.encoder = nn.Sequential(
            nn.PixelUnshuffle(PATCH_SIZE),
            nn.Conv2d(3 * FRAMES_PER_LATENT * PATCH_SIZE**2, fine, 1),
            _ResidualBlock(fine),
            _create_conv(fine, coarse, stride=2),
            _ResidualBlock(coarse),
            _create_conv(coarse, 2 * z_dim),
        )
        self.decoder = nn.Sequential(
            _create_conv(z_dim, coarse),
            _ResidualBlock(coarse),
            _ResidualBlock(coarse),
            nn.Conv2d(coarse, 4 * fine, 1),
            nn.PixelShuffle(2),
            _ResidualBlock(fine),
            _create_conv(fine, 3 + FRAMES_PER_LATENT * PATCH_SIZE**2),
        )

    def encode(self, pixels: Tensor) -> AutoencoderKLOutput:
        """Encode (B, 3, 4k + 1, H, W) in [-1, 1] to a distribution over (B, z, k + 1, H / 8, W / 8)."""
        padded = torch.cat([pixels[:, :, :1]] * (FRAMES_PER_LATENT - 1) + [pixels], dim=2)
        frame_groups = (padded.transpose(1, 2) - self.background).reshape(
            -1, FRAMES_PER_LATENT * 3, *pixels.shape[3:]
        )
        moments = self.encoder(frame_groups).unflatten(0, (len(pixels), -1)).transpose(1, 2)
        return AutoencoderKLOutput(DiagonalGaussianDistribution(moments))

    def decode(self, latents: Tensor, return_dict: bool = True) -> DecoderOutput | tuple[Tensor]:
        """Decode (B, z, k + 1, H / 8, W / 8) to (B, 3, 4k + 1, H, W)."""
        features = self.decoder(latents.transpose(1, 2).flatten(0, 1)).float()
        colors = functional.interpolate(features[:, :3] - self.background, scale_factor=PATCH_SIZE)
        masks = functional.pixel_shuffle((MASK_GAIN * (features[:, 3:] - 0.5)).sigmoid(), PATCH_SIZE)
        frame_groups = torch.addcmul(self.background, masks[:, :, None], colors[:, None])
        pixels = frame_groups.reshape(len(latents), -1, 3, *frame_groups.shape[3:])[
            :, FRAMES_PER_LATENT - 1 :
        ].transpose(1, 2)
        return DecoderOutput(pixels) if return_dict else (pixels,)

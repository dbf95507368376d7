"""The GPU's decoding path, run eagerly on the CPU."""

import pytest
import torch
from diffusers import AutoencoderKLWan

from dynsc.generators import vaes
from dynsc.generators.kernels.wan_decoder import ChunkDecoder
from tests.support.pipelines import load_tiny_generator


@pytest.mark.parametrize(("batch_size", "frame_count"), [(1, 1), (2, 4)])
@torch.no_grad()
def test_float32_pixels_match_the_stock_decoder(batch_size, frame_count):
    torch.manual_seed(0)
    vae = AutoencoderKLWan(base_dim=4, num_res_blocks=1)
    for name, weight in vae.named_parameters():
        if name.endswith("gamma"):
            weight.uniform_(0.5, 1.5)
    latents = torch.randn(batch_size, 16, frame_count, 2, 3)
    actual = torch.cat(list(map(ChunkDecoder(vae).decode, latents.split(1, dim=2))), dim=2)
    torch.testing.assert_close(actual.clamp(-1, 1), vae.decode(latents).sample, atol=1e-4, rtol=0)


def test_bfloat16_decoding_is_close_and_leaves_the_float32_model_unchanged(monkeypatch):
    generator = load_tiny_generator("wan")
    latents = torch.randn(1, 16, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    expected = generator.decode(latents)
    with monkeypatch.context() as patch:
        patch.setattr(vaes, "supports_bfloat16", lambda device: True)
        actual = generator.decode(latents)
    assert 0 < (actual.float() - expected).abs().mean() < 1
    assert torch.equal(generator.decode(latents), expected)

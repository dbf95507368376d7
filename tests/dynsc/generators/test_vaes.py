import pytest
import torch

from dynsc.config.model import ClipShape
from tests.support.pipelines import load_stock_pipeline, load_tiny_generator
from tests.support.tracing import create_meta_inputs, load_on_meta, trace_costs

pytestmark = pytest.mark.parametrize("name", ["wan", "wan-ti2v", "cogvideox"])


@torch.no_grad()
def test_chunked_encoding_and_decoding_match_the_stock_vae(name):
    generator, vae = load_tiny_generator(name), load_stock_pipeline(name).vae
    frames = torch.randint(256, (2, 25, 16, 16, 3), generator=torch.Generator().manual_seed(0)).byte()
    raw = vae.encode(frames.permute(0, 4, 1, 2, 3) / 127.5 - 1).latent_dist.mode()
    if name.startswith("wan"):
        mean, std = (
            torch.tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std")
        )
        latents = (raw - mean) / std
    else:
        latents = raw * vae.config.scaling_factor
    torch.testing.assert_close(generator.encode(frames), latents)
    pixels = 127.5 * (vae.decode(raw).sample.clamp(-1, 1) + 1).permute(0, 2, 3, 4, 1)
    assert (generator.decode(latents) - pixels).abs().max() < 0.52


@pytest.mark.slow
def test_memory_is_independent_of_length_and_batch_and_matches_the_plan(name, tmp_path):
    generator, peaks = load_on_meta(name, tmp_path, num_layers=1), []
    for frames, clips in ((17, 1), (33, 2)):
        shape = ClipShape(frames=frames, height=480, width=720, fps=8)
        latents = create_meta_inputs(name, generator, shape)[0].expand(clips, -1, -1, -1, -1)
        with trace_costs() as decoding:
            video = generator.decode(latents)
        with trace_costs() as encoding:
            generator.encode(video)
        peaks.append([encoding.peak / (480 * 720), decoding.peak / (480 * 720)])
    cost, pixels = generator.vae.cost, video[..., 0].numel()
    assert peaks == [pytest.approx([cost.encode_bytes, cost.decode_bytes], rel=0.01)] * 2
    assert [encoding.flops / pixels, decoding.flops / pixels] == pytest.approx(
        [cost.encode_flops, cost.decode_flops], rel=0.02
    )

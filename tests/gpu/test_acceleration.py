"""Compiled blocks and the bfloat16 decoder, at the real widths, against eager diffusers with peft."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from diffusers import AutoencoderKLWan
from peft import LoraConfig, inject_adapter_in_model

from dynsc.config.model import AdapterConfig, ClipShape
from dynsc.generators.kernels.acceleration import compile_blocks
from dynsc.generators.lora.adapters import get_adapter_weights, load_adapter
from dynsc_trainer.nft.policies import Policies
from tests.support.models import perturb_weights
from tests.support.pipelines import load_tiny_generator
from tests.support.tracing import FULL_SIZE, create_meta_inputs, save_configs

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

DEVICE = "cuda"
LORA = AdapterConfig()
BFLOAT16_ROUNDING = 2**-8
"""peft computes the adapter's products in float32, so ours are rounded once more."""
FULL_CLIP = ClipShape(frames=81, height=480, width=832, fps=16)
SMALL_CLIP = ClipShape(frames=17, height=256, width=416, fps=16)


class Models:
    """One random transformer as dynsc's compiled policies, and as stock models."""

    def __init__(self, directory, name, layer_count, shape, dtype="bfloat16", autocast=False):
        self._directory = save_configs(name, directory, num_layers=layer_count)
        self._name, self._autocast = name, autocast
        self.generator = load_tiny_generator(name, directory, DEVICE, dtype=dtype)
        torch.manual_seed(0)
        with torch.device(DEVICE):
            model = self.generator.transformer_class(**FULL_SIZE[name] | {"num_layers": layer_count})
        model.bfloat16().save_pretrained(directory / "transformer")
        compile_blocks(self.generator.transformer)
        self.policies = Policies(self.generator.transformer, LORA, seed=0, gradient_checkpointing=True)
        latents, _, conditioning = create_meta_inputs(name, self.generator, shape)
        self._latents = torch.randn(latents.shape, device=DEVICE)
        self._conditioning = {
            key: (torch.ones if key == "text_mask" else torch.randn)(value.shape, device=DEVICE)
            for key, value in conditioning.items()
        }

    def create_stock(self, dtype, source):
        """A stock model with the adapter of the policy `source`, and its prediction function."""
        generator = load_tiny_generator(self._name, self._directory, DEVICE, dtype=dtype)
        model = generator.transformer_class.from_pretrained(
            self._directory, subfolder="transformer", dtype=getattr(torch, dtype)
        ).to(DEVICE)
        config = LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules=list(LORA.targets))
        inject_adapter_in_model(config, model)
        for weight in get_adapter_weights(model).values():
            weight.data = weight.data.float()
        load_adapter(model, get_adapter_weights(source))
        return model, partial(self.predict, generator=generator)

    def predict(self, policy, generator=None):
        autocast = self._autocast and generator is None
        with torch.autocast(DEVICE, torch.bfloat16) if autocast else nullcontext():
            t = self._latents.new_full([1], 0.7)
            return (generator or self.generator).predict(policy, self._latents, t, self._conditioning)

    def compute_results(self, policy, predict):
        """The prediction without gradients, the one with them, and the adapter's gradient."""
        policy.zero_grad()
        prediction = predict(policy)
        (prediction - self._latents).square().mean().backward()
        gradient = torch.cat(
            [weight.grad.flatten() for _, weight in sorted(get_adapter_weights(policy).items())]
        )
        return torch.no_grad()(predict)(policy), prediction.detach(), gradient


def compute_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def compute_slope(actual, expected):
    """The least-squares factor from `expected` to `actual`, which unbiased rounding leaves at 1."""
    return float((actual * expected).sum() / expected.square().sum())


@pytest.mark.parametrize(
    ("name", "layer_count", "shape", "dtype", "autocast"),
    [
        ("wan", 2, FULL_CLIP, "bfloat16", False),
        ("wan", 30, SMALL_CLIP, "bfloat16", False),
        ("wan", 2, SMALL_CLIP, "float32", True),
        ("wan-i2v", 2, SMALL_CLIP, "bfloat16", False),
        ("sana", 2, SMALL_CLIP, "bfloat16", False),
        ("cogvideox", 2, SMALL_CLIP, "bfloat16", False),
        ("cogvideox", 2, SMALL_CLIP, "bfloat16", True),
    ],
)
def test_compiled_results_are_as_accurate_as_stock_bfloat16_and_repeat(
    tmp_path, name, layer_count, shape, dtype, autocast, record_property
):
    models = Models(tmp_path, name, layer_count, shape, dtype, autocast)
    policy = models.policies.current_policy
    perturb_weights(get_adapter_weights(policy), 0.02)
    expected, stock = (
        models.compute_results(*models.create_stock(each, policy)) for each in ("float32", "bfloat16")
    )
    actual, repeated = (models.compute_results(policy, models.predict) for _ in range(2))
    errors, stock_errors = (list(map(compute_error, results, expected)) for results in (actual, stock))
    repeat_errors = list(map(compute_error, repeated, actual))
    record_property("errors, stock errors, repeat errors", (errors, stock_errors, repeat_errors))
    record_property("prediction checksum", float(actual[0].double().square().sum()))
    assert all(error < stock + BFLOAT16_ROUNDING for error, stock in zip(errors, stock_errors, strict=True))
    assert repeat_errors[:2] == [0, 0]
    assert repeat_errors[2] < stock_errors[2]  # attention's backward kernel adds in no fixed order


@torch.no_grad()
def test_compiled_policies_follow_their_own_adapters_without_recompiling(tmp_path, record_property):
    models = Models(tmp_path, "wan", 2, FULL_CLIP)
    policies = models.policies
    reference, untrained = models.predict(policies.reference_policy), models.predict(policies.old_policy)
    stock, predict_stock = models.create_stock("float32", policies.old_policy)
    stock_untrained = predict_stock(stock)

    def measure_slope(policy):
        load_adapter(stock, get_adapter_weights(policy))
        return compute_slope(models.predict(policy) - untrained, predict_stock(stock) - stock_untrained)

    with torch.compiler.set_stance("fail_on_recompile"):
        # The first size changes each weight by a tenth of its bfloat16 precision.
        for size in (2e-5, 1e-2):
            perturb_weights(get_adapter_weights(policies.current_policy), size)
            policies.update_old_policy(0)
            policies.update_ema_policy(0.5)
            slopes = [measure_slope(policy) for policy in (policies.old_policy, policies.ema_policy)]
            record_property(f"slopes at {size}", slopes)
            assert slopes == pytest.approx([1, 1], abs=0.2)
            assert torch.equal(models.predict(policies.reference_policy), reference)


@torch.no_grad()
def test_compiled_bfloat16_decoding_matches_the_stock_float32_vae(tmp_path, record_property):
    torch.manual_seed(0)
    vae = AutoencoderKLWan().to(DEVICE)
    vae.save_pretrained(save_configs("wan", tmp_path) / "vae")
    generator = load_tiny_generator("wan", tmp_path, DEVICE)
    size = generator.geometry.get_latent_shape(FULL_CLIP.model_copy(update={"frames": 13}))
    latents = torch.randn(1, *size, device=DEVICE)
    mean, std = latents.new_tensor([vae.config.latents_mean, vae.config.latents_std]).view(2, -1, 1, 1, 1)
    expected = 127.5 * (vae.decode(latents * std + mean).sample.movedim(1, -1).cpu() + 1)
    actual = generator.decode(latents)
    psnr = float(10 * torch.log10(255**2 / (actual - expected).square().mean()))
    record_property("PSNR, pixel std", (psnr, float(expected.std())))
    assert psnr > 45
    assert torch.equal(generator.decode(latents), actual)

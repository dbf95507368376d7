"""The supported pipelines as tiny random models of the real classes, with the real schedulers."""

import atexit
import gc
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from dynsc.config.model import AdapterConfig, ClipShape, ModelConfig
from dynsc.generators.families.conformance import ConformanceSuite, StockPipeline
from dynsc.generators.families.registry import load_generator
from dynsc.generators.protocol import stack_conditioning
from tests.support import pipeline_components as components

# Releasing an encoder runs a full garbage collection, which would otherwise traverse every imported module.
gc.freeze()
atexit.register(gc.unfreeze)

WORDS = ["<pad>", "<unk>", "a", "cat", "dog", "car", "runs", "sits", "blurry"]
SHAPE = ClipShape(frames=9, height=32, width=64, fps=8)
"""Valid for each of PIPELINES. Like the real model, `cogvideox-i2v` accepts no other shape."""
PROMPT, NEGATIVE = "a cat runs", "blurry"
T5 = {"vocab_size": len(WORDS), "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1}
CHAT_TEMPLATE = (
    "{{ 'a ' * 108 }}{% set content = messages[-1].content %}"
    "{{ content if content is string else content[0].text }} a"
)
"""HunyuanVideo 1.5 drops the 108 tokens of its system message, and needs one after an empty prompt."""
LTX2_TARGETS = tuple(f"attn{index}.{name}" for index in (1, 2) for name in AdapterConfig().targets)
FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
V_PREDICTION = {
    "prediction_type": "v_prediction",
    "rescale_betas_zero_snr": True,
    "timestep_spacing": "trailing",
    "clip_sample": False,
}


def _create_tokenizer():
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", chat_template=CHAT_TEMPLATE
    )


def _create_wan_vae():
    return diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)


def _create_wan(**overrides):
    size = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32}
    return {
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)),
        "vae": _create_wan_vae(),
        "scheduler": diffusers.UniPCMultistepScheduler(**FLOW, flow_shift=3.0),
        "transformer": diffusers.WanTransformer3DModel(**size, text_dim=16, freq_dim=32, **overrides),
    }


def _create_wan_i2v():
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    clip = transformers.CLIPVisionConfig(**size, image_size=16, patch_size=8)
    return _create_wan(in_channels=36, image_dim=8, added_kv_proj_dim=24) | {
        "image_encoder": transformers.CLIPVisionModel(clip),
        "image_processor": transformers.CLIPImageProcessor(size=16, crop_size=16),
    }


def _create_sana():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    gemma = transformers.Gemma2Config(
        vocab_size=len(WORDS), hidden_size=16, intermediate_size=16, num_hidden_layers=1, **heads
    )
    return {
        "text_encoder": transformers.Gemma2Model(gemma),
        "vae": _create_wan_vae(),
        "scheduler": diffusers.DPMSolverMultistepScheduler(**FLOW, flow_shift=8.0),
        "transformer": diffusers.SanaVideoTransformer3DModel(
            num_layers=2,
            num_attention_heads=2,
            attention_head_dim=12,
            num_cross_attention_heads=2,
            cross_attention_head_dim=12,
            cross_attention_dim=24,
            caption_channels=16,
        ),
    }


def _create_cogvideox(scheduler, **overrides):
    size = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "time_embed_dim": 16}
    clip = {
        "sample_frames": SHAPE.frames,
        "sample_height": SHAPE.height // 8,
        "sample_width": SHAPE.width // 8,
    }
    return {
        "text_encoder": transformers.T5EncoderModel(transformers.T5Config(**T5)),
        "vae": diffusers.AutoencoderKLCogVideoX(
            block_out_channels=(4, 4, 4, 4), layers_per_block=1, norm_num_groups=2, scaling_factor=0.7
        ),
        "scheduler": scheduler,
        "transformer": diffusers.CogVideoXTransformer3DModel(**size, **clip, text_embed_dim=16, **overrides),
    }


def _create_cogvideox_2b():
    return _create_cogvideox(diffusers.CogVideoXDDIMScheduler(**V_PREDICTION))


def _create_cogvideox_5b_i2v():
    return _create_cogvideox(
        diffusers.CogVideoXDPMScheduler(**V_PREDICTION, snr_shift_scale=1.0),
        in_channels=32,
        use_rotary_positional_embeddings=True,
        use_learned_positional_embeddings=True,
    )


def _create_wan_ti2v():
    channels = {"z_dim": 4, "in_channels": 12, "out_channels": 12, "base_dim": 4, "decoder_base_dim": 4}
    statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.5], "latents_std": [0.5, 1.0, 0.7, 1.2]}
    vae = diffusers.AutoencoderKLWan(
        **channels,
        **statistics,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        is_residual=True,
        patch_size=2,
        scale_factor_spatial=16,
    )
    return _create_wan(in_channels=4, out_channels=4) | {"vae": vae, "expand_timesteps": True}


def _create_wan_a14b(boundary_ratio, **overrides):
    second_expert = _create_wan(**overrides)["transformer"]
    return _create_wan(**overrides) | {"transformer_2": second_expert, "boundary_ratio": boundary_ratio}


def _create_skyreels():
    transformer = diffusers.SkyReelsV2Transformer3DModel(
        num_layers=2, num_attention_heads=2, attention_head_dim=12, ffn_dim=32, text_dim=16, freq_dim=32
    )
    return _create_wan() | {"transformer": transformer}


class StockSana(StockPipeline):
    def run_pipeline(self, pipeline, num_frames, **arguments):
        return pipeline(frames=num_frames, use_resolution_binning=False, **arguments).frames


class StockCogVideoX(StockPipeline):
    def run_pipeline(self, pipeline, **arguments):
        def encode_without_noise(pixels):
            """The pipeline samples the image's latent, and dynsc takes its mean."""
            encoded = type(pipeline.vae).encode(pipeline.vae, pixels)
            encoded.latent_dist.sample = lambda generator: encoded.latent_dist.mode()
            return encoded

        with patch.object(pipeline.vae, "encode", encode_without_noise):
            result = pipeline(**arguments).frames
        return result.transpose(1, 2) if arguments["output_type"] == "latent" else result


@dataclass(frozen=True)
class TinyPipeline:
    pipeline_class: type
    create_components: Callable
    needs_image: bool = False
    stock: StockPipeline = field(default_factory=StockPipeline)
    shape: ClipShape = SHAPE
    adapter: AdapterConfig = field(default_factory=lambda: AdapterConfig(rank=4, alpha=12))

    def save(self, directory, **overrides):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            arguments = {"tokenizer": _create_tokenizer()} | self.create_components() | overrides
        self.pipeline_class(**arguments).save_pretrained(directory)
        return directory

    def create_suite(self, model):
        return ConformanceSuite(model, self.shape, self.stock, adapter=self.adapter)


PIPELINES = {
    "wan": TinyPipeline(diffusers.WanPipeline, _create_wan),
    "wan-i2v": TinyPipeline(diffusers.WanImageToVideoPipeline, _create_wan_i2v, True),
    "sana": TinyPipeline(diffusers.SanaVideoPipeline, _create_sana, False, StockSana()),
    "sana-i2v": TinyPipeline(diffusers.SanaImageToVideoPipeline, _create_sana, True, StockSana()),
    "cogvideox": TinyPipeline(diffusers.CogVideoXPipeline, _create_cogvideox_2b, False, StockCogVideoX()),
    "cogvideox-i2v": TinyPipeline(
        diffusers.CogVideoXImageToVideoPipeline, _create_cogvideox_5b_i2v, True, StockCogVideoX()
    ),
}
"""The pipelines that tests of other components use. Each has one transformer and accepts SHAPE."""
ALL_PIPELINES = PIPELINES | {
    "wan-ti2v": TinyPipeline(diffusers.WanPipeline, _create_wan_ti2v),
    "wan-ti2v-i2v": TinyPipeline(diffusers.WanImageToVideoPipeline, _create_wan_ti2v, True),
    "wan-a14b": TinyPipeline(diffusers.WanPipeline, partial(_create_wan_a14b, 0.875)),
    "wan-a14b-i2v": TinyPipeline(
        diffusers.WanImageToVideoPipeline, partial(_create_wan_a14b, 0.9, in_channels=36), True
    ),
    "ltx2": TinyPipeline(
        diffusers.LTX2Pipeline,
        components.create_ltx2,
        stock=components.StockLtx2(),
        shape=ClipShape(frames=25, height=64, width=96, fps=24),
        adapter=AdapterConfig(rank=4, alpha=12, targets=LTX2_TARGETS),
    ),
    "hunyuan": TinyPipeline(
        diffusers.HunyuanVideo15Pipeline, components.create_hunyuan, False, components.StockHunyuan()
    ),
    "hunyuan-i2v": TinyPipeline(
        diffusers.HunyuanVideo15ImageToVideoPipeline,
        components.create_hunyuan_i2v,
        True,
        components.StockHunyuan(),
    ),
    "cosmos-i2v": TinyPipeline(
        diffusers.Cosmos2_5_PredictBasePipeline, components.create_cosmos, True, components.StockCosmos()
    ),
}
"""Those of every built-in model family."""
TINY_PIPELINES = ALL_PIPELINES | {"skyreels": TinyPipeline(diffusers.SkyReelsV2Pipeline, _create_skyreels)}
"""With the example of docs/model-families.md."""


@cache
def get_tiny_model_directory(name):
    """Saved once and shared by all tests, so copy it before changing it."""
    directory = Path(tempfile.mkdtemp(prefix=f"tiny-{name}-"))
    atexit.register(partial(shutil.rmtree, directory, ignore_errors=True))
    return TINY_PIPELINES[name].save(directory)


def load_tiny_generator(name, directory=None, device="cpu", **settings):
    spec = ModelConfig(
        path=str(directory or get_tiny_model_directory(name)), negative_prompt=NEGATIVE, **settings
    )
    return load_generator(spec, torch.device(device))


def load_stock_pipeline(name, directory=None):
    tiny = TINY_PIPELINES[name]
    return tiny.stock.load_pipeline(tiny.pipeline_class, directory or get_tiny_model_directory(name))


def create_first_frame(seed=0, shape=SHAPE):
    rng = torch.Generator().manual_seed(seed)
    return torch.randint(256, (shape.height, shape.width, 3), generator=rng, dtype=torch.uint8)


def encode_conditioning(generator, videos=1, shape=SHAPE):
    """Return `generator.sample`'s conditioning and negative, for PROMPT and `create_first_frame()`."""
    (image,) = (
        generator.encode_images([create_first_frame(0, shape)], shape) if generator.needs_image else [{}]
    )
    return [
        stack_conditioning([text | image] * videos) for text in generator.encode_prompts([PROMPT, NEGATIVE])
    ]


@cache
def prepare_pipeline(name):
    """Return a generator and its `encode_conditioning`. All tests share them, so do not modify them."""
    generator = load_tiny_generator(name)
    return generator, *encode_conditioning(generator, shape=ALL_PIPELINES[name].shape)


def sample_stock_pipeline(pipeline, seed, sampler, output="latent", shape=SHAPE):
    """Run a stock pipeline on the inputs of `encode_conditioning`. Latents are (B, C, T, H, W)."""
    tiny = next(each for each in ALL_PIPELINES.values() if each.pipeline_class is type(pipeline))
    image = create_first_frame(0, shape) if tiny.needs_image else None
    return tiny.stock.sample_video(pipeline, (PROMPT, NEGATIVE), image, shape, sampler, seed, output)

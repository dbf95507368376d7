"""The components of tiny LTX-2, HunyuanVideo 1.5 and Cosmos pipelines, and how to run the stock ones."""

from unittest.mock import patch

import diffusers
import transformers
from diffusers.pipelines.cosmos import pipeline_cosmos2_5_predict
from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

from dynsc.generators.families.conformance import StockPipeline

LANGUAGE_MODEL = {
    "vocab_size": 16,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
QWEN = LANGUAGE_MODEL | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 4]}}
VISION_MODEL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TRANSFORMER = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}


def create_ltx2():
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8, 16, 32, 64),
        decoder_block_out_channels=(8, 16, 32),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
        decoder_causal=False,
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
    vae.latents_mean.normal_(0, 0.3)
    vae.latents_std.uniform_(0.5, 1.5)
    connector = {"num_attention_heads": 1, "attention_head_dim": 16, "num_layers": 1}
    audio = {"audio_in_channels": 4, "audio_out_channels": 4, "audio_cross_attention_dim": 16}
    components = {
        "text_encoder": transformers.Gemma3TextModel(
            transformers.Gemma3TextConfig(**LANGUAGE_MODEL, head_dim=8)
        ),
        "connectors": LTX2TextConnectors(
            caption_channels=16,
            text_proj_in_factor=4,
            **{
                f"{stream}_connector_{key}": value
                for stream in ("video", "audio")
                for key, value in connector.items()
            },
        ),
        "vae": vae,
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(
            base_channels=4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8
        ),
        "vocoder": LTX2Vocoder(
            in_channels=16,
            hidden_channels=4,
            upsample_kernel_sizes=[4],
            upsample_factors=[2],
            resnet_kernel_sizes=[3],
            resnet_dilations=[[1]],
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True,
            base_shift=0.95,
            max_shift=2.05,
            base_image_seq_len=1024,
            shift_terminal=0.1,
        ),
        "transformer": diffusers.LTX2VideoTransformer3DModel(
            **TRANSFORMER,
            **audio,
            in_channels=4,
            out_channels=4,
            cross_attention_dim=32,
            audio_num_attention_heads=2,
            audio_attention_head_dim=8,
            caption_channels=16,
            rope_type="split",
        ),
    }
    for block in components["transformer"].transformer_blocks:
        block.attn2.to_v.weight.data *= 10  # a prompt is only 3 of the 1,024 tokens that it attends to
    return components


class StockLtx2(StockPipeline):
    def run_pipeline(self, pipeline, **arguments):
        """The pipeline has no video-only mode, so its transformer is called with `isolate_modalities`."""
        other_guidance = {"stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0}
        other_guidance |= {f"audio_{key}": value for key, value in other_guidance.items()}
        with pipeline.transformer.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"isolate_modalities": True}), with_kwargs=True
        ):
            result = pipeline(**arguments, **other_guidance, audio_guidance_scale=None).frames
        if arguments["output_type"] == "latent":
            return pipeline._normalize_latents(result, pipeline.vae.latents_mean, pipeline.vae.latents_std)
        return result


def create_hunyuan():
    glyph_encoder = transformers.T5Config(vocab_size=384, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    return {
        "text_encoder": transformers.Qwen2_5_VLTextModel(transformers.Qwen2_5_VLTextConfig(**QWEN)),
        "text_encoder_2": transformers.T5EncoderModel(glyph_encoder),
        "tokenizer_2": transformers.ByT5Tokenizer(),
        "guider": diffusers.ClassifierFreeGuidance(guidance_scale=6.0),
        "vae": diffusers.AutoencoderKLHunyuanVideo15(
            latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1, scaling_factor=0.8
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0),
        "transformer": diffusers.HunyuanVideo15Transformer3DModel(
            **TRANSFORMER,
            in_channels=9,
            out_channels=4,
            num_refiner_layers=1,
            text_embed_dim=16,
            text_embed_2_dim=8,
            image_embed_dim=8,
            rope_axes_dim=(4, 6, 6),
        ),
    }


def create_hunyuan_i2v():
    siglip = transformers.SiglipVisionConfig(**VISION_MODEL, image_size=16, patch_size=8)
    return create_hunyuan() | {
        "image_encoder": transformers.SiglipVisionModel(siglip),
        "feature_extractor": transformers.SiglipImageProcessor(size={"height": 16, "width": 16}),
    }


class StockHunyuan(StockPipeline):
    def load_adapter(self, pipeline, paths):
        pipeline.transformer.load_lora_adapter(paths[0])

    def run_pipeline(self, pipeline, guidance_scale, **arguments):
        pipeline.guider = pipeline.guider.new(guidance_scale=guidance_scale)
        # Image-to-video takes no size, and picks a bucket by the image's aspect ratio.
        size = [arguments.pop(key) for key in ("height", "width")] if "image" in arguments else None
        with patch.object(pipeline.video_processor, "calculate_default_height_width", return_value=size):
            return pipeline(**arguments).frames


class MockGuardrail:
    """Replaces NVIDIA's guardrail, which needs downloaded weights. It accepts everything."""

    def to(self, device):
        pass

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


def create_cosmos():
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    qwen = transformers.Qwen2_5_VLConfig(text_config=QWEN, vision_config=vision)
    return {
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(qwen),
        "vae": diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction",
            use_flow_sigmas=True,
            use_karras_sigmas=True,
            sigma_max=200.0,
            sigma_min=0.01,
        ),
        "transformer": diffusers.CosmosTransformer3DModel(
            **TRANSFORMER,
            in_channels=17,
            text_embed_dim=16,
            adaln_lora_dim=4,
            rope_scale=(1.0, 3.0, 3.0),
            extra_pos_embed_type=None,
            use_crossattn_projection=True,
            crossattn_proj_in_channels=48,
            encoder_hidden_states_channels=16,
        ),
    }


class StockCosmos(StockPipeline):
    def run_pipeline(self, pipeline, guidance_scale, **arguments):
        # For an instance of this class the pipeline truncates frames to uint8, where dynsc rounds them.
        with patch.object(pipeline_cosmos2_5_predict, "CosmosSafetyChecker", type(None)):
            return pipeline(guidance_scale=guidance_scale - 1, **arguments).frames


pipeline_cosmos2_5_predict.CosmosSafetyChecker = MockGuardrail
# These pipelines' constructors fix their padded lengths, whose 1,985 tokens would dominate the tests' time.
for pipeline_class in (diffusers.HunyuanVideo15Pipeline, diffusers.HunyuanVideo15ImageToVideoPipeline):
    for attribute in ("tokenizer_max_length", "tokenizer_2_max_length", "vision_num_semantic_tokens"):
        setattr(pipeline_class, attribute, property(lambda self: 12, lambda self, value: None))

"""The real models' architectures with random weights, for timing where their weights are unavailable."""

from pathlib import Path

import torch
import transformers
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel

from dynsc.config.model import ModelConfig
from dynsc.generators.families.registry import load_generator
from dynsc.generators.protocol import Generator
from dynsc.perception.presets import PRESETS, Preset

SIZES: dict[str, dict] = {
    "wan": {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960},
    "vae": {},
    "resnet": {},
    "detr": {"num_labels": 91},
    "dino": {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518},
}
"""Where Wan-2.1-1.3B, DETR-R50 and DINOv2-small differ from their classes' defaults."""


def create_full_size_wan(directory: Path, device: torch.device | str = "cuda") -> Generator:
    """Without the text encoder, which is not resident during training."""
    with torch.device(device):
        transformer = WanTransformer3DModel(**SIZES["wan"]).bfloat16()
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    WanPipeline(None, None, AutoencoderKLWan(**SIZES["vae"]), scheduler, transformer).save_pretrained(
        directory
    )
    return load_generator(ModelConfig(path=str(directory), dtype="bfloat16"), torch.device(device))


def create_full_size_detr(directory: Path) -> Preset:
    """Its confidence thresholds are 0, so that the tracker and the embedder get detections."""
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(**SIZES["resnet"], out_features=["stage4"])
    detector, embedder = str(directory / "detector"), str(directory / "embedder")
    detr = transformers.DetrConfig(backbone_config=backbone, **SIZES["detr"])
    transformers.DetrForObjectDetection(detr).save_pretrained(detector)
    transformers.DetrImageProcessor().save_pretrained(detector)
    transformers.Dinov2Model(transformers.Dinov2Config(**SIZES["dino"])).save_pretrained(embedder)
    transformers.BitImageProcessor().save_pretrained(embedder)
    thresholds = {"min_confidence": 0, "sure_confidence": 0}
    return PRESETS["detr"].model_copy(update={"detector": detector, "embedder": embedder, **thresholds})

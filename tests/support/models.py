"""Random models of the real classes, saved in the hub's directory layout."""

from itertools import islice

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel

from dynsc.perception.presets import PRESETS
from dynsc.validation import experiment
from dynsc.whole_frame.measures import WholeFrameModels


def create_tiny_detr_preset(directory):
    """The `detr` preset on random local weights, with no confidence thresholds."""
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    detr = transformers.DetrConfig(
        backbone_config=backbone, num_queries=3, d_model=32, encoder_layers=1, decoder_layers=1
    )
    dino = transformers.Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2)
    for name, model, processor in (
        ("detector", transformers.DetrForObjectDetection(detr), transformers.DetrImageProcessor()),
        ("embedder", transformers.Dinov2Model(dino), transformers.BitImageProcessor()),
    ):
        model.save_pretrained(directory / name)
        processor.save_pretrained(directory / name)
    local = {name: str(directory / name) for name in ("detector", "embedder")}
    return PRESETS["detr"].model_copy(
        update=local | {"min_confidence": 0, "sure_confidence": 0, "frame_pixels": 96 * 96, "patch_count": 64}
    )


def create_tiny_whole_frame_models(directory):
    """Save a random DINOv2, CLIP and VideoMAE classifier, and return their `WholeFrameModels`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    layers = sizes | {"intermediate_size": 24}
    vision = layers | {"image_size": 32, "patch_size": 8}
    crop = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    vocabulary = {word: index for index, word in enumerate(["?", "a", "red", "disc", "<end>"])}
    text = layers | {"vocab_size": 5, "bos_token_id": 0, "pad_token_id": 0, "eos_token_id": 4}
    tokenizer = Tokenizer(WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 4)])
    components = {
        "subject": [
            transformers.Dinov2Model(transformers.Dinov2Config(**sizes, patch_size=56, image_size=224)),
            transformers.BitImageProcessor(),
        ],
        "clip": [
            transformers.CLIPModel(
                transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
            ),
            transformers.CLIPImageProcessor(**crop),
            transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer),
        ],
        "video": [
            transformers.VideoMAEForVideoClassification(
                transformers.VideoMAEConfig(**vision, num_frames=4, num_labels=5)
            ),
            transformers.VideoMAEImageProcessor(**crop),
        ],
    }
    for role, parts in components.items():
        for part in parts:
            part.save_pretrained(directory / role)
    return WholeFrameModels(**{role: str(directory / role) for role in components})


def perturb_weights(weights, size=0.05):
    """Add seeded noise to an adapter, which is the identity at initialization."""
    random = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in weights.values():
            weight += size * torch.randn(weight.shape, generator=random).to(weight.device)


def subsample_whole_frames(monkeypatch, stride=60):
    """Compute the synthetic experiment's whole-frame score, which dominates its time, on fewer frames."""
    compute = experiment.compute_whole_frame_consistency
    monkeypatch.setattr(
        experiment,
        "compute_whole_frame_consistency",
        lambda video, embedder: compute(islice(video, 0, None, stride), embedder),
    )

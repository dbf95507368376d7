"""Inference of VideoAlign's reward model (github.com/KwaiVGI/VideoAlign): Qwen2-VL, a LoRA and a linear head.

The head reads the hidden states of three special tokens in a fixed prompt, and gives visual quality (VQ),
motion quality (MQ) and text alignment (TA).
"""

import ast
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from accelerate import init_empty_weights
from peft import LoraConfig, inject_adapter_in_model
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import resize
from transformers import AutoProcessor, Qwen2VLConfig, Qwen2VLModel
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from dynsc.errors import DynscError, VideoError, list_validation_errors
from dynsc.perception.backends import network
from dynsc.perception.presets import hash_local_weights
from dynsc.utils.devices import resolve_device
from dynsc.video.clip import Frame

DIMENSIONS = ("VQ", "MQ", "TA")
REWARD_TOKENS = [f"<|{dimension}_reward|>" for dimension in DIMENSIONS]
TEMPLATE_FILE, TEMPLATE_VARIABLE = "prompt_template.py", "DETAILED_PROMPT_WITH_SPECIAL_TOKEN"
MIN_FRAMES, MAX_FRAMES = 4, 768
SIDE_MULTIPLE = 28
MIN_FRAME_PIXELS = 128 * SIDE_MULTIPLE**2


class _DataSection(BaseModel):
    fps: PositiveFloat = 2.0
    num_frames: PositiveInt | None = None
    max_frame_pixels: PositiveInt
    sample_type: Literal["uniform"] = "uniform"
    prompt_template_type: Literal["detailed_special"]


class _ModelSection(BaseModel):
    model_name_or_path: str
    output_dim: Literal[1, 3]
    use_special_tokens: Literal[True]


class _LoraSection(BaseModel):
    lora_r: PositiveInt
    lora_alpha: float
    use_rslora: bool = False


class _NormalizationSection(BaseModel):
    VQ_mean: float = 0.0
    VQ_std: PositiveFloat = 1.0
    MQ_mean: float = 0.0
    MQ_std: PositiveFloat = 1.0
    TA_mean: float = 0.0
    TA_std: PositiveFloat = 1.0


class CheckpointConfig(BaseModel):
    """The part of a checkpoint's `model_config.json` that inference depends on."""

    model_config = ConfigDict(alias_generator=lambda name: f"{name}_config")

    data: _DataSection
    model: _ModelSection
    peft_lora: _LoraSection
    inference: _NormalizationSection | None = None


class VideoAlignModel:
    """Loads a directory with `model_config.json` and `checkpoint-STEP/model.pth`, as VideoAlign releases it.

    Only the configuration and the processor of the base model are downloaded, not its weights.
    """

    def __init__(self, directory: Path, device: str) -> None:
        self._config, self._template = _read_config(directory), _read_prompt_template(directory)
        self._device = resolve_device(device)
        weights_path, dtype = _find_weights(directory), network.select_dtype(self._device)
        self._processor = AutoProcessor.from_pretrained(self._config.model.model_name_or_path)
        self._processor.tokenizer.add_tokens(REWARD_TOKENS, special_tokens=True)
        self._reward_token_ids = torch.tensor(self._processor.tokenizer.convert_tokens_to_ids(REWARD_TOKENS))
        model, head = _load_weights(weights_path, self._config, len(self._processor.tokenizer))
        self._model, self._head = model.eval().to(self._device, dtype), head.to(self._device, torch.float32)
        settings = f"{self._config.model_dump_json(exclude={'model': {'model_name_or_path'}})} {dtype}"
        content = hash_local_weights(weights_path) + (settings + self._template).encode()
        self.identity = hashlib.sha256(content).hexdigest()

    def sample_frames(self, video: Iterable[Frame]) -> Tensor:
        """Return the model's input frames, uint8 (T, 3, H, W). `video` is iterated twice."""
        times, data = [frame.seconds for frame in video], self._config.data
        if len(times) < 2:
            raise VideoError(f"VideoAlign needs at least 2 frames, got {len(times)}")
        duration_seconds = (times[-1] - times[0]) * len(times) / (len(times) - 1)
        indices = set(select_frame_indices(len(times), duration_seconds, data.fps, data.num_frames))
        frames = []
        for index, (_, pixels) in enumerate(video):
            if index in indices:
                size = smart_resize(*pixels.shape[:2], SIDE_MULTIPLE, MIN_FRAME_PIXELS, data.max_frame_pixels)
                image = torch.tensor(np.ascontiguousarray(pixels)).permute(2, 0, 1)
                frames.append(resize(image, list(size), InterpolationMode.BICUBIC, antialias=True))
        return torch.stack(frames)

    @torch.inference_mode()
    def compute_rewards(self, frames: Tensor, prompt: str) -> list[float]:
        """Return the normalized VQ, MQ and TA for the output of `sample_frames`."""
        # A special token in the prompt, such as <|VQ_reward|>, must be tokenized as plain text.
        text = self._template.format(text_prompt=prompt.replace("<|", "< |"))
        messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": text}]}]
        chat = self._processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        inputs = self._processor(
            text=[chat], videos=[frames], do_resize=False, cap_pixels_per_frame=False, return_tensors="pt"
        )
        is_reward_token = torch.isin(inputs.input_ids[0], self._reward_token_ids)
        inputs = inputs.to(self._device)
        hidden_states = self._model(
            input_ids=inputs.input_ids,
            pixel_values_videos=inputs.pixel_values_videos,
            video_grid_thw=inputs.video_grid_thw,
            # VideoAlign is trained with sequential positions, not with Qwen2-VL's 3-D positions.
            position_ids=torch.arange(len(is_reward_token), device=self._device).expand(3, 1, -1),
            use_cache=False,
        ).last_hidden_state[0]
        # The head has one row per dimension, or one row that they share.
        logits = (hidden_states[is_reward_token].float() * self._head).sum(-1).tolist()
        statistics = dict(self._config.inference or _NormalizationSection())
        return [
            (logit - statistics[f"{dimension}_mean"]) / statistics[f"{dimension}_std"]
            for dimension, logit in zip(DIMENSIONS, logits, strict=True)
        ]


def select_frame_indices(
    frame_count: int, duration_seconds: float, fps: float, fixed_count: int | None = None
) -> list[int]:
    """Return an even number of uniformly spaced indices from the first frame to the last, as VideoAlign does.

    There are about `fps` per second, or `fixed_count` if it is given, and never more than `frame_count`.
    """
    max_count = min(MAX_FRAMES, frame_count) // 2 * 2
    # Rounding removes the floating-point error of timestamps, which would otherwise break ties.
    count = fixed_count or min(max(round(duration_seconds * fps, 6), MIN_FRAMES), max_count)
    return torch.linspace(0, frame_count - 1, min(2 * round(count / 2), frame_count)).round().long().tolist()


def _read_config(directory: Path) -> CheckpointConfig:
    path = directory / "model_config.json"
    if not path.is_file():
        raise DynscError(
            f"{path} does not exist; expected a directory with VideoAlign's VideoReward checkpoint"
        )
    try:
        return CheckpointConfig.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise DynscError(f"{path}: {list_validation_errors(error)[0]}") from error


def _read_prompt_template(directory: Path) -> str:
    """The template is in VideoAlign's repository, not in its checkpoint. It is parsed, never executed."""
    candidates = [parent / TEMPLATE_FILE for parent in (directory, *directory.absolute().parents[:2])]
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        raise DynscError(f"{candidates[0]} does not exist; copy it there from github.com/KwaiVGI/VideoAlign")
    for node in ast.parse(path.read_bytes()).body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(template))) if (
                name == TEMPLATE_VARIABLE and re.findall(r"<\|\w+_reward\|>", template) == REWARD_TOKENS
            ):
                return template
    raise DynscError(f"{path} must define {TEMPLATE_VARIABLE} as a string with {', '.join(REWARD_TOKENS)}")


def _find_weights(directory: Path) -> Path:
    """Return the weights of the highest step."""
    paths = {
        int(step): path
        for path in directory.glob("checkpoint-*/model.pth")
        if (step := path.parent.name.removeprefix("checkpoint-")).isdecimal()
    }
    if not paths:
        raise DynscError(f"{directory} has no checkpoint-STEP/model.pth")
    return paths[max(paths)]


def _load_weights(
    path: Path, config: CheckpointConfig, vocabulary_size: int
) -> tuple[torch.nn.Module, Tensor]:
    """Return the backbone, and the head's weight (output_dim, hidden_size)."""
    # The keys are those of transformers 4.45's Qwen2VLForConditionalGeneration, inside a PeftModel.
    weights = {
        re.sub(r"^model\.", "language_model.", key.removeprefix("base_model.model.")): tensor
        for key, tensor in torch.load(path, "cpu", weights_only=True, mmap=True).items()
    }
    weights.pop("lm_head.weight", None)
    base_config = Qwen2VLConfig.from_pretrained(config.model.model_name_or_path)
    base_config.text_config.vocab_size = vocabulary_size
    targets = [key.partition(".lora_A.")[0] for key in weights if ".lora_A." in key]
    with init_empty_weights():
        model, lora = Qwen2VLModel(base_config), config.peft_lora
        if (
            targets
        ):  # left unmerged, because merging into bfloat16 weights would round most of the update away
            adapter = LoraConfig(
                target_modules=targets, r=lora.lora_r, lora_alpha=lora.lora_alpha, use_rslora=lora.use_rslora
            )
            inject_adapter_in_model(adapter, model)
    if mismatched := weights.keys() ^ {*model.state_dict(), "rm_head.weight"}:
        problem = "unexpected" if min(mismatched) in weights else "missing"
        raise DynscError(f"{problem} key {min(mismatched)} in {path}: expected a VideoAlign reward model")
    head = weights.pop("rm_head.weight")
    model.load_state_dict(weights, assign=True)
    return model, head

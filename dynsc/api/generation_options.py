"""The options of `generate_videos`, which override the settings of its source, and the LoRAs they select."""

__lazy_modules__ = [
    "dynsc.generators.lora.arithmetic",
    "dynsc.generators.lora.files",
    "dynsc.generators.protocol",
]

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dynsc.api.arguments import MAX_SEED, Dtype, require_choice, require_integer, require_positive
from dynsc.api.generation_source import GenerationSource
from dynsc.api.run_policy import RunPolicy, SamplingSettings
from dynsc.config.model import ClipShape, ModelConfig, SamplerConfig, WeightedLora
from dynsc.config.stage import VideoSize
from dynsc.errors import DynscError
from dynsc.generators.lora.arithmetic import list_lora_tensors, read_weighted_lora
from dynsc.generators.lora.files import Lora, find_lora_file, hash_lora_files
from dynsc.generators.lora.metadata import AdapterMetadata
from dynsc.generators.protocol import Generator
from dynsc.prompts import Prompt, collapse_whitespace, read_prompts
from dynsc.runs.directory import RunDirectory
from dynsc.utils.hashing import hash_tensors


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """None selects the source's value."""

    prompts: Sequence[str]
    prompt_file: str | None
    images: Sequence[Path]
    limit: int | None
    count: int | None
    seed: int | None
    size: str | tuple[int, int] | None
    seconds: float | None
    chunk_seconds: float | None
    fps: float | None
    steps: int | None
    guidance: float | None
    shift: float | None
    negative_prompt: str | None
    dtype: Dtype | None
    batch: int | None

    def __post_init__(self) -> None:
        for name, value in self._get_given_values(
            "seconds", "chunk_seconds", "fps", "guidance", "shift"
        ).items():
            require_positive(name, value)
        for name, value in self._get_given_values("limit", "count", "steps", "batch").items():
            require_integer(name, value, 1)
        require_integer("seed", self.seed, 0, MAX_SEED)
        require_choice("dtype", self.dtype, Dtype)
        if self.guidance is not None and self.guidance < 1:
            raise DynscError(f"--guidance must be at least 1, not {self.guidance}")

    def _get_given_values(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def resolve_model(self, settings: SamplingSettings) -> ModelConfig:
        return settings.model.model_copy(update=self._get_given_values("negative_prompt", "dtype"))

    def resolve_sampler(
        self, settings: SamplingSettings, generator: "Generator", recorded: Sequence[SamplerConfig]
    ) -> SamplerConfig:
        """Each value comes from its option, or else from the samplers that `--lora` files record, if any."""
        given = self._get_given_values(*SamplerConfig.model_fields)
        defaults = recorded or [settings.sampler or generator.default_sampler]
        first, *others = (each.model_copy(update=given) for each in defaults)
        conflicts = {
            f"--{name}"
            for other in others
            for name, value in _resolve_values(other, generator).items()
            if value != _resolve_values(first, generator)[name]
        }
        if conflicts:
            raise DynscError(
                f"the LoRAs record different samplers, so give {' and '.join(sorted(conflicts))}"
            )
        return SamplerConfig(**_resolve_values(first, generator))

    def resolve_shape(self, settings: SamplingSettings) -> ClipShape:
        video = (settings.video.model_dump() if settings.video else {}) | self._get_given_values("fps")
        if self.size is not None:
            text = self.size if isinstance(self.size, str) else "x".join(map(str, self.size))
            sides = re.fullmatch(r"\s*([1-9]\d*)\s*[xX*\u00d7]\s*([1-9]\d*)\s*", text)
            if not sides:
                raise DynscError(f"--size is a width and a height, as in 832x480, not '{self.size}'")
            video |= {"width": int(sides[1]), "height": int(sides[2])}
        seconds = self.seconds or settings.seconds
        if seconds is None or video.keys() != VideoSize.model_fields.keys():
            raise DynscError(
                f"no shipped recipe has the model '{settings.model.path}', "
                "so give --size, --fps and --seconds, or a recipe that names it"
            )
        return VideoSize(**video).get_clip_shape(seconds)

    def resolve_prompts(self, settings: SamplingSettings) -> list[Prompt]:
        if self.prompts and self.prompt_file is not None:
            raise DynscError("give --prompt or --prompts, not both")
        if self.prompts:
            prompts = [Prompt(collapse_whitespace(text)) for text in self.prompts]
            if not all(prompt.text for prompt in prompts):
                raise DynscError("a --prompt is empty")
        elif file := settings.prompts if self.prompt_file is None else self.prompt_file:
            prompts = read_prompts(file)
        else:
            raise DynscError("this source has no prompts of its own; give --prompt TEXT or --prompts FILE")
        return self._attach_images(prompts)[: self.limit]

    def _attach_images(self, prompts: list[Prompt]) -> list[Prompt]:
        if not self.images:
            return prompts
        if len(self.images) not in (1, len(prompts)):
            raise DynscError(f"give one --image, or one for each of the {len(prompts)} prompts")
        if missing := [image for image in self.images if not image.is_file()]:
            raise DynscError(f"there is no image {missing[0]}")
        return [
            each._replace(image=self.images[index % len(self.images)]) for index, each in enumerate(prompts)
        ]


def _resolve_values(sampler: SamplerConfig, generator: "Generator") -> dict[str, Any]:
    return dict(sampler) | {"shift": generator.resolve_shift(sampler.shift)}


class SelectedLora(NamedTuple):
    lora: "Lora"
    """Scaled by its strength."""
    digest: str
    metadata: AdapterMetadata = AdapterMetadata()
    """Empty for the source's own adapter, whose settings are the source's."""


def select_loras(arguments: Sequence[str], source: GenerationSource) -> list[SelectedLora]:
    """Return the LoRAs in `arguments`, or else the source's own adapter."""
    if arguments:
        return [_select_argument(parse_lora_argument(argument)) for argument in arguments]
    if source.adapter:
        return [_select_file(WeightedLora(path=str(source.adapter)))]
    lora = source.policy.read_lora() if source.policy else None
    return [SelectedLora(lora, hash_tensors(list_lora_tensors(lora)))] if lora else []


def parse_lora_argument(argument: str) -> WeightedLora:
    """`PATH` or `PATH:STRENGTH`. An argument that names an existing path has no strength."""
    path, _, suffix = argument.rpartition(":")
    if Path(argument).expanduser().exists() or not (path and Path(path).expanduser().exists()):
        return WeightedLora(path=argument)
    try:
        return WeightedLora(path=path, strength=float(suffix))
    except ValueError:
        raise DynscError(
            f"--lora {argument}: expected a finite number as the strength, got '{suffix}'"
        ) from None


def _select_argument(spec: WeightedLora) -> SelectedLora:
    """A run directory stands for its result with a valid gain."""
    path = Path(spec.path).expanduser()
    if not RunDirectory(path).manifest.exists():
        return _select_file(spec)._replace(metadata=AdapterMetadata.from_file(find_lora_file(spec.path)))
    policy = RunPolicy(path)
    if policy.adapter_file is None:
        raise DynscError(f"--lora {path}: that run trained all of the weights, and has no adapter")
    selected = _select_file(spec.model_copy(update={"path": str(policy.adapter_file)}))
    return selected._replace(metadata=policy.metadata)


def _select_file(spec: WeightedLora) -> SelectedLora:
    lora, suffix = read_weighted_lora(spec), "" if spec.strength == 1 else f":{spec.strength}"
    return SelectedLora(lora._replace(name=lora.name + suffix), hash_lora_files(lora.name) + suffix)

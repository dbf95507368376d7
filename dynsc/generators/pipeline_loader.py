"""A diffusers pipeline in a directory or on the hub, read one component at a time."""

import gc
import inspect
import math
import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError

import dynsc_configs
from dynsc.config.model import ModelConfig
from dynsc.errors import DynscError, get_first_line
from dynsc.generators.architecture import NOT_A_PIPELINE, require_pipeline_layout

ENCODER_ACTIVATION_BYTES = 2**31
"""The device memory reserved for an encoder's activations."""
FLOAT32_COMPONENTS = ("vae", "image_encoder")
"""The other models load in `spec.dtype`."""


class PipelineLoader:
    """A component is a key of `model_index.json`. Every failure raises `DynscError`."""

    def __init__(self, spec: ModelConfig, transformer_dtype: str | None = None) -> None:
        self.spec, self.transformer_dtype = spec, getattr(torch, transformer_dtype or spec.dtype)
        directory = dynsc_configs.resolve_path(spec.path, "models")
        self._source = str(directory) if directory.exists() else spec.path
        require_pipeline_layout(spec)
        with self._translate_errors():
            try:
                self.index: dict[str, Any] = diffusers.DiffusionPipeline.load_config(self._source)
            except OSError as error:
                if isinstance(error.__context__, RemoteEntryNotFoundError):
                    raise self.create_error(NOT_A_PIPELINE) from error
                raise
        self.pipeline_name = spec.pipeline or str(self.index.get("_class_name"))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise DynscError(f"can't open model '{self.spec.path}': {get_first_line(error)}") from error

    def create_error(self, reason: str) -> DynscError:
        """Return the error "model 'PATH' `reason`"."""
        return DynscError(f"model '{self.spec.path}' {reason}")

    def has_component(self, component: str) -> bool:
        entry = self.index.get(component)
        return isinstance(entry, list) and not component.startswith("_") and entry[-1] is not None

    def get_class_name(self, component: str, *supported: str) -> str:
        """Return the name of the component's class, which must be in `supported` unless that is empty."""
        if not self.has_component(component):
            raise self.create_error(f"has no {component} in its model_index.json")
        name = self.index[component][-1]
        if supported and name not in supported:
            raise self.create_error(f"has a {name} as its {component}; supported: {', '.join(supported)}")
        return name

    def get_class(self, component: str) -> Any:
        """Find the class in diffusers, in transformers, or in its own module if that is already imported."""
        name, library = self.get_class_name(component), self.index[component][0]
        for module in (
            diffusers,
            transformers,
            getattr(diffusers.pipelines, library, None),
            sys.modules.get(library),
        ):
            if component_class := getattr(module, name, None):
                return component_class
        raise self.create_error(f"has a {name} as its {component}, which diffusers and transformers lack")

    def read_config(self, component: str, model_class: Any) -> dict[str, Any]:
        """Include the class's defaults, because a published config lacks the keys that were added later."""
        defaults = {key: each.default for key, each in inspect.signature(model_class).parameters.items()}
        with self._translate_errors():
            return defaults | model_class.load_config(self._source, subfolder=component)

    def load_component(self, component: str, model_class: Any, dtype: torch.dtype | None = None) -> Any:
        """Load a model in `dtype` or, without `dtype`, a scheduler, tokenizer or config."""
        with self._translate_errors():
            if dtype is None:
                return model_class.from_pretrained(self._source, subfolder=component)
            model, loading_info = model_class.from_pretrained(
                self._source, subfolder=component, dtype=dtype, output_loading_info=True
            )
        # diffusers and transformers only warn about missing tensors, and leave them uninitialized.
        if missing_keys := loading_info["missing_keys"]:
            raise self.create_error(
                f"lacks {len(missing_keys)} of its {component}'s tensors, such as {min(missing_keys)}"
            )
        return model

    def count_parameters(self, component: str) -> int:
        """Count from the component's config, without reading its weights."""
        model_class = self.get_class(component)
        with self._translate_errors(), torch.device("meta"):
            if issubclass(model_class, diffusers.ModelMixin):
                model = model_class.from_config(self.read_config(component, model_class))
            else:
                model = model_class(self.load_component(component, transformers.AutoConfig))
        return model.num_parameters()

    def load_pipeline(self, pipeline_class: Any, **components: Any) -> Any:
        """Load the stock pipeline. An entry of `components`, even None, replaces the stored one."""
        for name in self._list_models(excluded=components):
            dtype = torch.float32 if name in FLOAT32_COMPONENTS else getattr(torch, self.spec.dtype)
            components[name] = self.load_component(name, self.get_class(name), dtype)
        with self._translate_errors():
            return pipeline_class.from_pretrained(self._source, **components)

    @contextmanager
    def open_encoders(
        self, pipeline_class: Any, encoders: Sequence[str], device: torch.device, **components: Any
    ) -> Iterator[Any]:
        """Yield the stock pipeline with only `encoders` and `components` as models, and free them on exit."""
        for name in encoders:
            self.get_class_name(name)
        omitted = dict.fromkeys(self._list_models(excluded=[*encoders, *components]))
        pipeline = self.load_pipeline(pipeline_class, **omitted, **components)
        try:
            for name in encoders:
                _move_encoder(getattr(pipeline, name), device)
            yield pipeline
        finally:
            for name in encoders:
                setattr(pipeline, name, None)
            gc.collect()
            torch.cuda.empty_cache()

    def _list_models(self, excluded: Container[str]) -> list[str]:
        """Return the components that have weights."""
        names = [name for name in self.index if name not in excluded and self.has_component(name)]
        return [name for name in names if issubclass(self.get_class(name), torch.nn.Module)]


def _move_encoder(encoder: Any, device: torch.device) -> None:
    """Use sequential CPU offloading if the encoder does not fit in the device's free memory."""
    if encoder.get_memory_footprint() + ENCODER_ACTIVATION_BYTES < _get_free_bytes(device):
        encoder.to(device)
    else:
        accelerate.cpu_offload(encoder, device)


def _get_free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]

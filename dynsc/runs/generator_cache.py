"""The one generator that a process keeps loaded. The trainer and an in-process worker share it."""

import gc

import torch

from dynsc.config.model import ModelConfig
from dynsc.generators.families.registry import load_generator
from dynsc.generators.protocol import Generator
from dynsc.runs.directory import RunDirectory
from dynsc.runs.stage_results import resolve_run_model


class GeneratorCache:
    def __init__(self, device: torch.device, run: RunDirectory) -> None:
        self.device, self._run = device, run
        self._generator: Generator | None = None
        self._key: tuple[ModelConfig, str] | None = None

    def __call__(self, model: ModelConfig, transformer_dtype: str | None = None) -> Generator:
        """Return the generator of `model`, evicting any other. The dtype defaults to `model.dtype`."""
        model, dtype = resolve_run_model(model, self._run), transformer_dtype or model.dtype
        if self._generator is None or self._key != (model, dtype):
            self.evict_generator()
            self._generator, self._key = load_generator(model, self.device, dtype), (model, dtype)
        return self._generator

    def evict_generator(self) -> None:
        """Free the cached generator. This is required after its weights were trained in place."""
        if self._generator is not None:
            self._generator = None
            gc.collect()

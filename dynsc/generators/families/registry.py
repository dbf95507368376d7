"""Selecting a checkpoint's model family.

To add a model family to dynsc, list its class in `FAMILIES`. Another package registers its own model family
as an entry point in `ENTRY_POINT_GROUP`. See docs/model-families.md.
"""

import logging
from importlib.metadata import EntryPoint, entry_points

import torch

from dynsc.config.model import ModelConfig
from dynsc.errors import DynscError, get_first_line
from dynsc.generators.families.base import BaseGenerator
from dynsc.generators.families.cogvideox import CogVideoX, CogVideoXImageToVideo
from dynsc.generators.families.cosmos import CosmosImageToVideo
from dynsc.generators.families.hunyuan_video15 import HunyuanVideo15, HunyuanVideo15ImageToVideo
from dynsc.generators.families.ltx2 import Ltx2
from dynsc.generators.families.sana import Sana, SanaImageToVideo
from dynsc.generators.families.wan import Wan, WanImageToVideo
from dynsc.generators.families.wan22 import WanA14B, WanA14BImageToVideo, WanTi2v, WanTi2vImageToVideo
from dynsc.generators.pipeline_loader import PipelineLoader

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "dynsc.model_families"
"""An entry point's name is a pipeline class name, and its object is a subclass of `BaseGenerator`."""
FAMILIES: dict[str, tuple[type[BaseGenerator], ...]] = {
    "WanPipeline": (WanA14B, WanTi2v, Wan),
    "WanImageToVideoPipeline": (WanA14BImageToVideo, WanTi2vImageToVideo, WanImageToVideo),
    "SanaVideoPipeline": (Sana,),
    "SanaImageToVideoPipeline": (SanaImageToVideo,),
    "CogVideoXPipeline": (CogVideoX,),
    "CogVideoXImageToVideoPipeline": (CogVideoXImageToVideo,),
    "LTX2Pipeline": (Ltx2,),
    "HunyuanVideo15Pipeline": (HunyuanVideo15,),
    "HunyuanVideo15ImageToVideoPipeline": (HunyuanVideo15ImageToVideo,),
    "Cosmos2_5_PredictBasePipeline": (CosmosImageToVideo,),
}
"""By pipeline class name. The first class whose `matches_checkpoint` is true is used."""


def load_generator(
    spec: ModelConfig, device: torch.device, transformer_dtype: str | None = None
) -> BaseGenerator:
    """Return the generator for the checkpoint's pipeline class. Each component's weights load on first use.

    Args:
        transformer_dtype: Overrides `spec.dtype` for the transformer only.
    """
    loader = PipelineLoader(spec, transformer_dtype)
    return _select_family(loader)(loader, device)


def _select_family(loader: PipelineLoader) -> type[BaseGenerator]:
    """An entry point takes precedence over `FAMILIES`. Only those for this pipeline class are imported."""
    name, registered = loader.pipeline_name, entry_points(group=ENTRY_POINT_GROUP)
    plugins = {each.value: _load_entry_point(each) for each in registered.select(name=name)}
    plugins = {value: family for value, family in plugins.items() if family.matches_checkpoint(loader)}
    if len(plugins) > 1:
        raise loader.create_error(
            f"matches the entry points {' and '.join(sorted(plugins))} in {ENTRY_POINT_GROUP}: expected one"
        )
    for value, family in plugins.items():
        logger.info("Model family of %s: %s", loader.spec.path, value)
        return family
    for family in FAMILIES.get(name, ()):
        if family.matches_checkpoint(loader):
            return family
    if name in registered.names:
        raise loader.create_error(f"is a {name} for which no model family's matches_checkpoint is true")
    raise loader.create_error(
        f"is a {name}; supported: {', '.join(dict.fromkeys([*FAMILIES, *sorted(registered.names)]))}. "
        f"To add a model family, register it in the entry point group {ENTRY_POINT_GROUP}"
    )


def _load_entry_point(entry_point: EntryPoint) -> type[BaseGenerator]:
    label = f"entry point {entry_point.name} = {entry_point.value} in {ENTRY_POINT_GROUP}"
    try:
        family = entry_point.load()
    except Exception as error:
        raise DynscError(
            f"can't import the {label}: {type(error).__name__}: {get_first_line(error)}"
        ) from error
    if not (isinstance(family, type) and issubclass(family, BaseGenerator)):
        raise DynscError(f"the {label} is {family!r}: expected a subclass of BaseGenerator")
    if family.__abstractmethods__:
        raise DynscError(f"the {label} does not implement {', '.join(sorted(family.__abstractmethods__))}")
    return family

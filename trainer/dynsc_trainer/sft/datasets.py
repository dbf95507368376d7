"""The interface of the datasets that an sft stage trains on."""

from collections.abc import Callable, Generator, Iterable
from typing import Protocol

from torch import Tensor

from dynsc.config.sft import BUILTIN_SHAPES, SftStage
from dynsc.generators.protocol import Conditioning
from dynsc_trainer.context import StageContext
from dynsc_trainer.sft.batch_sampler import ClipBatch, ClipPool
from dynsc_trainer.sft.synthetic_dataset import SyntheticDataset
from dynsc_trainer.sft.video_dataset import VideoDataset


class ClipDataset(Protocol):
    sizes: dict[ClipPool, int]
    """The number of clips in each pool."""
    fingerprint: str | None
    """A hash of the clips and captions, or None if the recipe alone determines them."""
    content_fingerprint: str | None
    """A hash of every byte of the same files, which `fingerprint` only samples."""

    def encode_conditioning(self, batches: Iterable[ClipBatch]) -> None:
        """Encode the captions and first frames of all remaining whole `batches`. Every rank calls it."""

    def load_batches(self, batches: Iterable[ClipBatch]) -> Generator[tuple[Tensor, Conditioning]]:
        """Yield each batch's x0 latents (B, C, T, H, W), on the generator's device, and conditioning."""

    def delete_cache(self) -> None:
        """Delete the cached tensors."""


def open_dataset(context: StageContext, stage: SftStage, set_status: Callable[[str], None]) -> ClipDataset:
    """Return the dataset of `stage.data`. `set_status` receives the progress of scanning and encoding."""
    return (
        SyntheticDataset(context, stage)
        if stage.data == BUILTIN_SHAPES
        else VideoDataset(context, stage, set_status)
    )

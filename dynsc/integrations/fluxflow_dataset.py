"""FluxFlow for other trainers: a wrapper around a torch dataset of clips."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from dynsc.errors import DynscError
from dynsc.video.arrays import VideoArgumentError, get_frame_axes
from dynsc.video.fluxflow import shuffle_frames

PAPER_COUNTS = {16: 2, 33: 4, 49: 8}
"""The paper's number of shuffled frames, by the clip's frame count."""


class FluxFlowDataset(Dataset[Any]):
    """Applies `shuffle_frames` to each sample's clip, on every access. An iterable dataset stays iterable.

    A sample is a clip, a mapping that has it at `key` (default "video"), or a sequence that has it at index
    `key` (default 0). `axis` is the clip's time axis; by default it is inferred from the position of the
    three color channels. Without `count` or `ratio`, the count is the paper's for the nearest frame count.
    Orders come from torch's global generator, which `DataLoader` seeds for each worker and epoch.
    """

    def __new__(cls, dataset: Any = None, *arguments: Any, **options: Any) -> "FluxFlowDataset":
        if cls is FluxFlowDataset and isinstance(dataset, IterableDataset):
            return super().__new__(_IterableFluxFlowDataset)
        return super().__new__(cls)

    def __init__(
        self,
        dataset: Any,
        *,
        key: str | int | None = None,
        axis: int | None = None,
        count: int | None = None,
        ratio: float | None = None,
        block: int = 1,
        keep_first: bool = False,
    ) -> None:
        if block != 1 and count is None and ratio is None:
            raise DynscError(f"FluxFlow: block={block} needs count or ratio; the defaults are for block=1")
        self.dataset, self._key, self._axis = dataset, key, axis
        self._count, self._ratio, self._block, self._keep_first = count, ratio, block, keep_first

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._transform_sample(self.dataset[index])

    def _transform_sample(self, sample: Any) -> Any:
        if isinstance(sample, Mapping):
            key = "video" if self._key is None else self._key
            if key not in sample:
                raise DynscError(f"FluxFlow: the sample has no key {key!r}; set key to one of {list(sample)}")
            return {**sample, key: self._shuffle_clip(sample[key])}
        if isinstance(sample, Sequence):
            index, values = self._key or 0, list(sample)
            if not isinstance(index, int) or not -len(values) <= index < len(values):
                raise DynscError(
                    f"FluxFlow: key={index!r} is not an index of a sample of {len(values)} items"
                )
            values[index] = self._shuffle_clip(values[index])
            sample_type: Any = type(sample)
            return getattr(sample_type, "_make", sample_type)(values)  # a named tuple has _make
        return self._shuffle_clip(sample)

    def _shuffle_clip(self, clip: Any) -> Any:
        shape, axis, count = tuple(getattr(clip, "shape", ())), self._axis, self._count
        if len(shape) != 4 or not -4 <= (axis or 0) < 4:
            raise DynscError(
                f"FluxFlow: expected an array or tensor with 4 axes and axis in [-4, 3], "
                f"not {type(clip).__name__} of shape {shape} and axis={axis}"
            )
        if axis is None:
            try:
                axis = get_frame_axes(clip)[0]
            except VideoArgumentError as error:
                raise DynscError(
                    f"FluxFlow: can't infer the time axis of shape {shape}; set axis. "
                    "FluxFlow shuffles frames before the VAE, not latents"
                ) from error
        if count is None and self._ratio is None:
            count = PAPER_COUNTS[min(PAPER_COUNTS, key=lambda frame_count: abs(frame_count - shape[axis]))]
        return shuffle_frames(
            clip,
            count=count or 0,
            ratio=self._ratio or 0.0,
            block=self._block,
            keep_first=self._keep_first,
            seed=int(torch.randint(2**63 - 1, (), device="cpu")),
            axis=axis,
        )


class _IterableFluxFlowDataset(FluxFlowDataset, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return map(self._transform_sample, self.dataset)

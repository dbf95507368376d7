"""The trainer's process group. All ranks run the same loop and shard the work; only the main rank writes."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
from torch import distributed

from dynsc.errors import DynscError
from dynsc.utils.devices import parse_devices, resolve_device
from dynsc_trainer.optimizer import import_deepspeed

COLLECTIVE_TIMEOUT = timedelta(days=7)
"""Ranks block in collectives for hours while workers sample. torchrun terminates them if one dies."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankGroup:
    rank: int = 0
    world_size: int = 1
    context_size: int = 1
    """This many consecutive ranks train on the same micro-batches, each on a slice of the tokens."""
    is_fsdp: bool = False
    """Whether each forward and backward is a collective call of all ranks."""

    @property
    def is_main_rank(self) -> bool:
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        """The index of this rank's shard of the micro-batches."""
        return self.rank // self.context_size

    @property
    def data_size(self) -> int:
        return self.world_size // self.context_size

    def shard_micro_batches[Item](self, micro_batches: Sequence[Item]) -> list[tuple[Item, float]]:
        """Return this rank's micro-batches, each with the weight of its loss.

        The weight is 1. Under FSDP, micro-batches of weight 0 pad all shards to the same length.
        """
        shard = [(each, 1.0) for each in micro_batches[self.data_rank :: self.data_size]]
        if self.is_fsdp and len(shard) * self.data_size < len(micro_batches):
            shard.append((micro_batches[0], 0.0))
        return shard

    def shard_items[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's round-robin shard of `items`, which may be empty."""
        return items[self.rank :: self.world_size]

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's `value` in rank order. Values are serialized as JSON, and never pickled."""
        if self.world_size == 1:
            return [value]
        payload = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = [torch.zeros(1, dtype=torch.long) for _ in range(self.world_size)]
        distributed.all_gather(lengths, torch.tensor([len(payload)]))
        buffers = [torch.empty(int(max(lengths)), dtype=torch.uint8) for _ in lengths]
        padded = torch.nn.functional.pad(payload, (0, len(buffers[0]) - len(payload)), value=ord(" "))
        distributed.all_gather(buffers, padded)
        return [json.loads(buffer.numpy().tobytes()) for buffer in buffers]

    def all_reduce_sum(self, values: Mapping[str, float]) -> dict[str, float]:
        """Return the sum of each of `values` over the data shards, counting each context group once."""
        gathered = self.all_gather(dict(values))[:: self.context_size]
        return {name: sum(each[name] for each in gathered) for name in values}

    def run_on_all_ranks[Item](self, function: Callable[[], Item]) -> list[Item]:
        """Return every rank's JSON-serializable result. A user error on one rank is raised on all."""
        if self.world_size == 1:
            return [function()]
        try:
            outcome = {"result": function()}
        except (DynscError, OSError) as error:
            self.all_gather({"error": str(error)})
            raise
        outcomes = self.all_gather(outcome)
        for rank, each in enumerate(outcomes):
            if "error" in each:
                raise DynscError(f"on rank {rank}: {each['error']}")
        return [each["result"] for each in outcomes]

    def run_on_main_rank[Item](self, function: Callable[[], Item]) -> Item:
        """After a barrier, call `function` on the main rank, and return its result on all ranks."""
        self.all_gather(None)
        return cast(Item, self.run_on_all_ranks(lambda: function() if self.is_main_rank else None)[0])


SINGLE_PROCESS = RankGroup()


def select_rank_device(names: str, local_rank: int, local_world_size: int) -> str:
    """Return this rank's device from `names`: `auto`, `cpu`, or a list with one device per local rank."""
    devices = parse_devices(names)
    if devices == ["auto"]:
        return f"cuda:{local_rank}" if torch.cuda.is_available() else "auto"
    if devices == ["cpu"]:
        return "cpu"
    if len(devices) != local_world_size or len(set(devices)) < len(devices):
        raise DynscError(
            f"--device must name one device for each of this machine's {local_world_size} ranks, "
            f"not '{names}'"
        )
    return devices[local_rank]


@contextmanager
def init_distributed(devices: str) -> Iterator[tuple[RankGroup, torch.device]]:
    """Join the process group that torchrun describes, if any, and yield it with this rank's device."""
    rank, world_size, local_rank, local_world_size = (
        int(os.environ.get(name, default))
        for name, default in (("RANK", 0), ("WORLD_SIZE", 1), ("LOCAL_RANK", 0), ("LOCAL_WORLD_SIZE", 1))
    )
    device = resolve_device(select_rank_device(devices, local_rank, local_world_size))
    is_cuda = device.type == "cuda"
    model_name = f" ({torch.cuda.get_device_name(device)})" if is_cuda else ""
    logger.info("Device%s: %s%s", f" of rank {rank}" if world_size > 1 else "", device, model_name)
    if world_size == 1:
        yield SINGLE_PROCESS, device
        return

    deepspeed = import_deepspeed(device)
    if is_cuda:
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if is_cuda else "gloo", timeout=COLLECTIVE_TIMEOUT)
    deepspeed.init_distributed("nccl" if is_cuda else "gloo", verbose=False)
    if (actual := (distributed.get_rank(), distributed.get_world_size())) != (rank, world_size):
        raise DynscError(f"expected (rank, world size) {rank, world_size} from torchrun, got {actual}")
    yield RankGroup(rank, world_size), device
    distributed.destroy_process_group()

"""Resolving device names, and balancing a machine's processes over its devices with lock files."""

import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import torch
from filelock import FileLock, Timeout

from dynsc.errors import DynscError, get_first_line

DEVICE_DIRECTORY = Path("/dev")
LOCK_DIRECTORY_VARIABLE = "DYNSC_DEVICE_LOCKS"


def resolve_device(name: str) -> torch.device:
    """`auto` is the first visible GPU. It is the CPU only if no NVIDIA GPU is visible, usable or not."""
    is_auto = name == "auto"
    if is_auto:
        name = "cuda" if _has_visible_nvidia_gpu() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        if is_auto:
            raise DynscError(
                f"this machine has an NVIDIA GPU, but torch {torch.__version__} can't use it: "
                f"{get_first_line(error)}; update the driver, install a torch build for it, "
                "or give --device cpu"
            ) from error
        raise DynscError(f"can't use device '{name}': {get_first_line(error)}") from error


def _has_visible_nvidia_gpu() -> bool:
    """`device_count` asks NVML, which works with an old driver. A CPU build of torch always reports 0."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    return torch.cuda.device_count() > 0 or any(DEVICE_DIRECTORY.glob("nvidia[0-9]*"))


@contextmanager
def claim_device(names: str, role: str) -> Iterator[torch.device]:
    """Claim the device of `names`, such as `cuda:2,cuda:3`, that has the fewest processes of `role`.

    `auto` is every visible GPU, or the CPU if there is none.
    """
    choices = parse_devices(names)
    if choices == ["auto"]:
        choices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or choices
    with claim_least_used(choices, role) as name:
        device = resolve_device(name)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or libraries open a context on the first GPU as well
        yield device


def parse_devices(names: str) -> list[str]:
    """Split a list such as `cuda:2,cuda:3` into valid device names. `auto` gives `["auto"]`."""
    choices = names.lower().replace(",", " ").split()
    if not choices:
        raise DynscError("no device is named; give auto, or a list such as cuda:2,cuda:3")
    if choices == ["auto"]:
        return choices
    for name in choices:
        try:
            torch.device(name)
        except RuntimeError:
            raise DynscError(f"'{name}' is not a device; give a list such as cuda:2,cuda:3") from None
    return choices


@contextmanager
def claim_least_used(choices: Sequence[str], role: str) -> Iterator[str]:
    """Ties go to the first choice. The containers of one machine must share DYNSC_DEVICE_LOCKS."""
    if len(choices) == 1 and not choices[0].startswith("cuda"):
        yield choices[0]
        return
    directory = Path(
        os.environ.get(LOCK_DIRECTORY_VARIABLE) or Path.home() / ".cache/dynsc/devices" / socket.gethostname()
    )
    lock_directories = {name: directory / role / quote(name, safe="") for name in choices}
    with FileLock(directory / "choosing.lock"):
        chosen = min(choices, key=lambda name: sum(map(_is_locked, lock_directories[name].glob("*.lock"))))
        paths = (lock_directories[chosen] / f"{number}.lock" for number in itertools.count())
        claim = FileLock(next(itertools.filterfalse(_is_locked, paths)), thread_local=False)
        claim.acquire()
    try:
        yield chosen
    finally:
        claim.release()


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True

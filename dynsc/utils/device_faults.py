"""Classifying errors as transient, or as fatal to the CUDA context. It imports no torch."""

import errno
import re
from collections.abc import Iterator

from dynsc.errors import DynscError, get_first_line

CUDA_ERROR = re.compile(r"CUDA (driver )?error|Error \[CUDA\]|cuDNN error|CU(BLAS|DNN|FFT|SOLVER)_[A-Z_]+")
OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED")
REJECTED_ARGUMENT = re.compile(r"invalid (configuration )?argument|NOT_SUPPORTED|BAD_PARAM|INVALID_VALUE")
"""A kernel that is rejected before its launch leaves the CUDA context usable."""
TRANSIENT_ERRNOS = {
    errno.EAGAIN,
    errno.EDQUOT,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ENOSPC,
    errno.ESTALE,
}


class DeviceFaultError(DynscError):
    """This process's CUDA context is corrupt. Every later kernel fails, until the process is restarted."""


def find_device_fault(error: BaseException) -> DeviceFaultError | None:
    """Return the CUDA fault that caused `error`, if any. A DynscError may only quote a peer's."""
    for cause in _iterate_causes(error):
        message = get_first_line(cause)
        is_recoverable = OUT_OF_MEMORY.search(message) or REJECTED_ARGUMENT.search(message)
        if isinstance(cause, RuntimeError) and CUDA_ERROR.search(message) and not is_recoverable:
            return DeviceFaultError(f"the GPU is unusable until this process is restarted: {message}")
    return None


def is_transient(error: BaseException) -> bool:
    """Whether a retry may succeed: a resource such as the disk or GPU memory was temporarily unavailable."""
    if isinstance(error, OSError):
        return isinstance(error, ConnectionError | TimeoutError) or error.errno in TRANSIENT_ERRNOS
    message = get_first_line(error)
    return isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(message) or "new thread" in message)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__

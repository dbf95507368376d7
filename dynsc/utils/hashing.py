"""Deterministic seeds, and content hashes of tensors."""

__lazy_modules__ = ["torch"]

import hashlib
import json
from collections.abc import Iterable

import torch


def derive_seed(*parts: int | float | str) -> int:
    """Return a 63-bit seed that depends only on `parts`, such as (run seed, update, group, member)."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8]) >> 1


def get_tensor_bytes(tensor: "torch.Tensor") -> memoryview:
    """Return the tensor's raw bytes in row-major order, for any dtype and device."""
    return tensor.detach().cpu().flatten().view(torch.uint8).numpy().data


def hash_tensors(tensors: "Iterable[tuple[str, torch.Tensor]]") -> str:
    """Return the SHA-256 of the tensors' bytes, in the order of their names."""
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors):
        digest.update(get_tensor_bytes(tensor))
    return digest.hexdigest()

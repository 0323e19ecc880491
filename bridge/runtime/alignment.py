"""XLA borrows a tensor's memory only if it is aligned, and otherwise copies it on every call."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

import torch

from bridge.adapters.torch import move_storage

ALIGNMENT = 64
_MADV_PAGEOUT = 21
_MAPPINGS = Path("/proc/self/maps")


def _private_file_mappings() -> list[range]:
    rows = (line.split() for line in _MAPPINGS.read_text().splitlines()) if _MAPPINGS.exists() else ()
    spans = (row[0].split("-") for row in rows if row[1].endswith("p") and row[4] != "0")
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _page_out(address: int, size: int) -> None:
    """Only advice, which loses no data: without it the file's pages stay resident beside the copy."""
    skipped = address % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address - skipped), ctypes.c_size_t(size + skipped), _MADV_PAGEOUT)


def align_weights(weights: Iterable[torch.Tensor]) -> None:
    """Move weights that lie unaligned in a mapped file, as safetensors leaves them, into memory of their own.

    Other foreign memory stays where it is: its owner, a NumPy array say, may still write to it.
    """
    plain = map(torch.func.debug_unwrap, weights)  # `functional_call` may have put a transform's tensors there.
    unaligned = [w for w in plain if w.layout is torch.strided and w.untyped_storage().data_ptr() % ALIGNMENT]
    mappings = _private_file_mappings() if unaligned else []
    for weight in unaligned:
        address = weight.untyped_storage().data_ptr()
        if any(address in mapping for mapping in mappings):
            move_storage(weight)
            _page_out(address, weight.untyped_storage().nbytes())

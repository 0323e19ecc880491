"""The private parts of torch that a device in pure Python needs."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils.backend_registration
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._ops import OpOverload

from bridge.adapters.torch import find_op, hide_from_dynamo

KEY = "PrivateUse1"
_UNNAMED = "privateuseone"
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_storage_at: Any = torch._C._construct_storage_from_data_pointer
_SET = torch.ops.aten.set_.source_Storage_storage_offset


def taken_name() -> str | None:
    """The name under which something in this process has claimed PyTorch's one spare device type."""
    name = torch._C._get_privateuse1_backend_name()
    return name if name != _UNNAMED or hasattr(torch, _UNNAMED) else None


def claim_device(name: str, module: object) -> None:
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module)
    # Python cannot define an allocator, and without one `UntypedStorage(n, device=name)` and so `deepcopy` crash.
    # With the CPU's, such a storage is host memory, which a device tensor adopts when it is given it.
    c10 = ctypes.CDLL(torch._C.__file__)
    cpu_allocator, set_allocator = (
        c10._ZN3c1015GetCPUAllocatorEv,
        c10._ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh,
    )
    cpu_allocator.restype = ctypes.c_void_p
    set_allocator.argtypes, set_allocator.restype = (ctypes.c_int8, ctypes.c_void_p, ctypes.c_uint8), None
    set_allocator(int(torch._C._autograd.DeviceType.PrivateUse1), cpu_allocator(), 0)  # type: ignore[call-overload]


def aten_ops_with_cpu_kernels() -> Iterator[OpOverload]:
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::"):
            yield find_op(name)


def run_cpu_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For kernels that touch only sizes, strides and storages, and so work on any device."""
    return op.redispatch(_CPU_KEYS, *args, **kwargs)


def device_storage(host: Any, device: torch.device) -> Any:
    """The device's storage on the memory of a CPU storage, which it keeps alive."""
    storage = host.bridge_twin() if hasattr(host, "bridge_twin") else None
    if storage is None or (storage.data_ptr(), storage.nbytes()) != (host.data_ptr(), host.nbytes()):
        storage = _storage_at(host.data_ptr(), device, host.nbytes())
        storage.bridge_host, host.bridge_twin = host, weakref.ref(storage)
    return storage


def host_storage(storage: Any) -> Any:
    if hasattr(storage, "bridge_host"):
        return storage.bridge_host
    # PyTorch allocated this one, and owns its memory.
    host = _storage_at(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    host.bridge_owner = storage
    return host


def grow_storage(storage: Any, size: int) -> None:
    """In place, so that every view follows."""
    host: Any = torch.UntypedStorage(size)
    host[: storage.nbytes()].copy_(host_storage(storage))
    emptied = _storage_at(0, storage.device, 0)  # Two storages of different sizes swap only by way of an empty one.
    storage._swap_data_ptr_(emptied)
    storage._swap_data_ptr_(_storage_at(host.data_ptr(), storage.device, size))
    storage.bridge_host, host.bridge_twin = host, weakref.ref(storage)


def _like(blank: torch.Tensor, storage: Any, model: torch.Tensor) -> torch.Tensor:
    run_cpu_kernel(_SET, blank, storage, model.storage_offset(), model.shape, model.stride())
    torch._C._set_conj(blank, model.is_conj())
    torch._C._set_neg(blank, model.is_neg())
    return blank


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    return _like(torch.empty(0, dtype=tensor.dtype, device="cpu"), host_storage(tensor.untyped_storage()), tensor)


def device_view(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _like(blank, device_storage(tensor.untyped_storage(), device), tensor)


@contextlib.contextmanager
def sharing_versions(tensors: Sequence[torch.Tensor], views: Sequence[torch.Tensor]) -> Iterator[None]:
    """Tell autograd of each tensor that was changed through its host view."""
    pairs = [(t, v, v._version) for t, v in zip(tensors, views, strict=True) if t is not v and not v.is_inference()]
    yield
    torch.autograd.graph.increment_version([tensor for tensor, view, old in pairs if view._version != old])


PRINTING_FILE = torch._tensor_str.__file__


def unseen_by_dynamo(kernel: Any) -> Any:
    """Between two graphs, Dynamo would try to compile the kernel's own Python."""

    def run(*args: Any, **kwargs: Any) -> Any:
        outer = set_eval_frame(None)
        try:
            return kernel(*args, **kwargs)
        finally:
            set_eval_frame(outer)

    hide_from_dynamo(run)
    return run


def takes_numbers_as_tensors(op: OpOverload) -> bool:
    return torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)

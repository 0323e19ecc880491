"""The function that PyTorch's `associative_scan` calls on the CPU."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from bridge.support.patching import replacing_attribute

# The package's attribute of this name is the function, not the module.
_module: Any = importlib.import_module("torch._higher_order_ops.associative_scan")
unrolled_tree_scan: Callable[..., Any] = _module.generic_associative_scan


replacing_tree_scan = functools.partial(replacing_attribute, _module, "generic_associative_scan")


def combining_rows(combine: Any) -> Callable[..., Any]:
    """What `associative_scan` hands to its tree scan, without the `vmap` around the user's function."""
    vmapped = combine.keywords["combine_fn"]
    return functools.partial(combine, combine_fn=inspect.getclosurevars(vmapped).nonlocals["func"])

"""The private names behind `torch.distributed`'s functional collectives."""

from __future__ import annotations

from typing import Any

import torch

COLLECTIVES = torch.ops._c10d_functional


def ranks_of(group: Any) -> tuple[list[int], int]:
    """The ranks of a process group, as a collective op names it, and how many ranks there are in all."""
    resolve: Any = torch.distributed.distributed_c10d._resolve_process_group
    resolved = resolve(group) if isinstance(group, str) else group
    return torch.distributed.get_process_group_ranks(resolved), torch.distributed.get_world_size()

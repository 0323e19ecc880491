"""Turning a clone into a move where nothing uses its source afterwards, as in the idle arm of a branch."""

from __future__ import annotations

from bridge import ext
from bridge.ext import ir


def _path(op: ir.Operation, home: ir.Block) -> list[ir.Operation]:
    """The ops around `op`, from the one in `home` down to `op` itself."""
    path = [op]
    while path[0].block != home:
        path.insert(0, path[0].parent.operation)
    return path


def _may_follow(later: list[ir.Operation], earlier: list[ir.Operation]) -> bool:
    """Whether the op at the end of the path `later` can run after the one at the end of `earlier`."""
    for a, b in zip(later, earlier, strict=False):
        if a != b:
            return a.block == b.block and b.is_before_in_block(a)  # Else they are the two sides of a branch.
    return True


@ext.register_pass("quantum-remove-clones")
def elide_clones(module: ir.Operation) -> None:
    """Remove each clone after which no other use of its source can run."""
    for op in ext.walk(module):
        if op.name == "quantum.clone":
            source = op.operands[0]
            owner = ext.producer(source)
            home = source.owner if owner is None else owner.block
            path = _path(op, home)
            others = (_path(user, home) for user in ext.users(source) if user != op)
            if all(map(ext.is_branch, path[:-1])) and not any(_may_follow(p, path) for p in others):
                ext.replace(op, [source])

"""Private names of torch, jax and torch-mlir are imported or reached only in bridge/adapters."""

import ast

import pytest

from tests.helpers import ROOT

LIBRARIES = {"torch", "jax", "jaxlib", "torch_mlir"}


def dotted_names(tree):
    """Each imported name, and each chain of attributes that starts at one, spelled in full."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                imported[alias.asname or alias.name] = full
                yield full
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and rest.replace(".", "").isidentifier():
                yield f"{imported[first]}.{rest}"


def private_names(source):
    def is_private(name):
        # The name of an op, such as aten._to_copy, is part of every exported graph.
        parts = name.split(".")[: 3 if name.startswith("torch.ops.") else None]
        return parts[0] in LIBRARIES and any(part.startswith("_") and not part.endswith("__") for part in parts)

    return sorted(set(filter(is_private, dotted_names(ast.parse(source)))))


def test_only_adapters_use_private_names():
    files = [path for package in ("bridge", "dialects") for path in (ROOT / package).rglob("*.py")]
    found = {str(path): private_names(path.read_text()) for path in files if path.parent != ROOT / "bridge/adapters"}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    ["import torch._dynamo", "from jax._src import core", "from torch import _C", "import torch as t\nt.fx._x.y"],
)
def test_the_search_finds_each_spelling(source):
    assert private_names(source)

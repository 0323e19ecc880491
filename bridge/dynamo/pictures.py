"""A picture of an FX graph: DOT, and SVG and PNG where Graphviz is installed."""

from __future__ import annotations

import shutil
import subprocess
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import fx

from bridge.adapters.torch import pytree
from bridge.dynamo.nodes import fake_of, op_name, region_of
from bridge.errors import BridgeWarning, summary
from bridge.graph.nodes import line_of
from bridge.ir.dtypes import describe
from bridge.support.files import write_atomically

_COLORS = {"placeholder": "#dbeafe", "get_attr": "#fef9c3", "output": "#dcfce7"}
_LONGEST_ROW = 80
_MAX_SECONDS = 60


def _label(*rows: str) -> str:
    """Quoted, with nothing left that DOT would take for an escape, an entity or the end of the string."""
    shown = ("".join(c if c.isprintable() else " " for c in row[:_LONGEST_ROW]) for row in rows if row)
    return '"' + "\\n".join(r.replace("&", "&amp;").replace("\\", "\\\\").replace('"', '\\"') for r in shown) + '"'


def _statements(graph: fx.Graph, prefix: str) -> Iterator[str]:
    names = {node: f"{prefix}{position}" for position, node in enumerate(graph.nodes)}
    for node, name in names.items():
        tensors = [x for x in pytree.tree_leaves(fake_of(node)) if isinstance(x, torch.Tensor)]
        is_call, line = node.op.startswith("call"), line_of(node)
        constants = [repr(x) for x in (*node.args, *node.kwargs.values()) if isinstance(x, str | int | float)]
        label = _label(
            op_name(node) if is_call else node.name,
            ", ".join(constants),
            " ".join(describe(x.shape, x.dtype) for x in tensors),
            f"{Path(line.file).name}:{line.line}" if line and is_call else "",
        )
        yield f'{name} [label={label}, fillcolor="{_COLORS.get(node.op, "white")}"]'
        yield from (f"{names[source]} -> {name}" for source in node.all_input_nodes)
        if (region := region_of(node)) is not None:
            yield f"subgraph cluster_{name} {{ label={_label(node.name)}"
            yield from _statements(region.graph, f"{name}_")
            yield f"}} {name}_{len(region.graph.nodes) - 1} -> {name} [style=dashed]"


def to_dot(graph: fx.Graph) -> str:
    style = 'node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=10]'
    return "\n".join(["digraph {", *(f"  {line}" for line in (style, *_statements(graph, "n"))), "}\n"])


def draw(graph: fx.Graph, path: Path) -> None:
    """Write `path` with each of the suffixes."""
    text = to_dot(graph)
    write_atomically(path.with_suffix(".dot"), text)
    if (dot := shutil.which("dot")) is None:
        return
    # The limits keep the layout of a whole model quick, and its bitmap within what viewers open.
    for kind, limits in (("svg", []), ("png", ["-Gsize=40,120"])):
        command = [dot, f"-T{kind}", "-Gnslimit=2", "-Gmclimit=0.2", *limits]
        try:
            done = subprocess.run(command, input=text.encode(), capture_output=True, check=True, timeout=_MAX_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            warnings.warn(f"Graphviz could not draw {path}.dot: {summary(error)}", BridgeWarning, stacklevel=1)
            return
        write_atomically(path.with_suffix(f".{kind}"), done.stdout)

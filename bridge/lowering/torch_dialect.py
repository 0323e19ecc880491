"""The `torch` stage: the captured graph in torch-mlir's Torch dialect."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata
from torch_mlir import ir

from bridge.adapters.fx_importer import REGION_TARGETS, import_to_torch_dialect
from bridge.errors import BridgeError, summary
from bridge.graph.nodes import subgraph
from bridge.graph.regions import region_ops
from bridge.ir.context import diagnostic_error

_FIX = "use the stablehlo stage"


def _as_module(graph: fx.Graph, numbers: Iterator[int]) -> fx.GraphModule:
    """A copy whose constants and regions are attributes of a module, where the importer looks for them."""
    copy, root = fx.Graph(), torch.nn.Module()
    nodes: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        new = nodes[node] = copy.node_copy(node, nodes.__getitem__)
        if node.op == "get_attr":
            inner = subgraph(node)
            new.target = f"{'constant' if inner is None else 'region'}_{next(numbers)}"
            if inner is None:
                root.register_buffer(new.target, node.meta["attribute"].detach().contiguous())
            else:
                root.add_module(new.target, _as_module(inner, numbers))
        elif node.target is torch.ops.aten._local_scalar_dense.default:
            meta = new.all_input_nodes[0].meta  # The importer reads this op's dtype from an older key.
            meta["tensor_meta"] = TensorMetadata(meta["val"].shape, meta["val"].dtype, False, (), None, False, {})
        elif node.target is torch.ops.bridge.counting.default:
            new.target = torch.ops.aten.lt.Tensor
        elif node.target not in REGION_TARGETS and any(map(subgraph, node.all_input_nodes)):
            name = region_ops[node.target].name if node.target in region_ops else node.target
            raise BridgeError(f"the Torch dialect has no {name}", fix=_FIX).at(node.meta.get("line"))
    return fx.GraphModule(root, copy)


def to_torch_dialect(graph: fx.Graph) -> ir.Operation:
    """`main` has the same arguments and results as at the `hybrid` stage."""
    program = _as_module(graph, itertools.count())
    try:
        module = import_to_torch_dialect(program)
        module.verify()
    except ir.MLIRError as error:
        raise diagnostic_error(error, "torch-mlir's importer made invalid IR of this program", _FIX) from None
    except Exception as error:
        raise BridgeError(f"torch-mlir's importer cannot take this program: {summary(error)}", fix=_FIX) from error
    return module

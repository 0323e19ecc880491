"""A StableHLO module as the body of a `jax.jit`, which sees to partitioning, processes and platforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import config
from jax._src.interpreters import mlir
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, sdy, stablehlo

_PRODUCTS = ("stablehlo.dot_general", "stablehlo.convolution")

_module_call = Primitive("hlo_bridge_module")
_module_call.multiple_results = True
_module_call.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray(y.shape, y.dtype) for y in results])


def _constrain(op: Any, dim: int, mesh: jax.sharding.Mesh) -> None:
    (axis,), rank = mesh.axis_names, op.result.type.rank
    dims = ", ".join(f'{{"{axis}"}}' if k == dim else "{}" for k in range(rank))
    sharding = ir.Attribute.parse(f'#sdy.sharding<mesh<["{axis}"={mesh.size}]>, [{dims}]>')
    with ir.InsertionPoint(op), op.location:
        constraint = sdy.ShardingConstraintOp(op.operands[0], sharding)
    op.result.replace_all_uses_with(constraint.result)


def _lower(context: Any, *arguments: Any, artifact: bytes, mark: str, mesh: Any, results: Any) -> Any:
    outer = context.module_context
    module = stablehlo.deserialize_portable_artifact(outer.context, artifact)

    def adapt(op: Any) -> Any:
        if mark in op.attributes:
            _constrain(op, op.attributes[mark].value, mesh)
        elif op.name in _PRODUCTS:
            # A GPU would otherwise round float32 factors to ten bits.
            op.attributes["precision_config"] = ir.ArrayAttr.get([stablehlo.PrecisionAttr.get("HIGHEST")] * 2)
        return ir.WalkResult.ADVANCE

    module.operation.walk(adapt)
    types = ir.SymbolTable(module.operation)["main"].type.results
    name = mlir.merge_mlir_modules(outer.module, "program", module, dst_symtab=outer.symbol_table)
    return func.CallOp(types, name, list(arguments)).results


mlir.register_lowering(_module_call, _lower)


def compile_partitioned(
    artifact: bytes,
    mark: str,
    mesh: jax.sharding.Mesh,
    arguments: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
) -> jax.stages.Compiled:
    """The result of each op with the attribute `mark` is split along the dimension that it names. The partitioner
    chooses for the results, and for the arguments that have no sharding."""

    def program(*arrays: Any) -> Any:
        return _module_call.bind(*arrays, artifact=artifact, mark=mark, mesh=mesh, results=tuple(results))

    with jax.enable_x64(True), jax.set_mesh(mesh), config.use_shardy_partitioner(True):
        return jax.jit(program, keep_unused=True).lower(*arguments).compile()

"""`torch.func` and `torch.autograd.grad` inside a program. The function runs once on plain fakes, between marks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.adapters.torch import pytree
from bridge.adapters.torch_functorch import broadcast_to_tree, pick_arguments, replace_arguments, version_of
from bridge.errors import BridgeError
from bridge.graph.transforms import JVP, REBATCH, UNBATCH, VJP
from bridge.ir.dtypes import describe


def _differentiable(tree: Any, role: str) -> list[Tensor]:
    leaves = pytree.tree_leaves(tree)
    for leaf in leaves or [None]:
        if not (isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())):
            kind = describe(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise BridgeError(f"{role} of a derivative is {kind}", fix="use tensors of real or complex numbers")
    return leaves


def _fitted(given: Any, model: Any, role: str) -> list[Tensor]:
    """The cotangents or tangents `given` for the tensors of `model`, in their dtypes."""
    leaves, models = _differentiable(given, role), pytree.tree_leaves(model)
    if [x.shape for x in leaves] != [x.shape for x in models]:
        shapes, wanted = ([tuple(x.shape) for x in tensors] for tensors in (leaves, models))
        raise BridgeError(f"{role} has the shapes {shapes}, but needs {wanted}", fix="give one for each tensor")
    return [x if x.dtype is y.dtype else x.to(y.dtype) for x, y in zip(leaves, models, strict=True)]


def _like(model: Any, leaves: Sequence[Any], has_history: bool = True) -> Any:
    """`leaves` in the structure of `model`. Under `no_grad`, a transform's results are constants to those around it."""
    kept = leaves if has_history and torch.is_grad_enabled() else pytree.tree_map_only(Tensor, Tensor.detach, leaves)
    return pytree.tree_unflatten(kept, pytree.tree_structure(model))


def _returned(tree: Any) -> Any:
    return _like(tree, pytree.tree_leaves(tree))


def _run_unchanged(inputs: Sequence[Tensor], function: Callable[[], Any]) -> Any:
    versions = list(map(version_of, inputs))
    results = function()
    if versions != list(map(version_of, inputs)):
        raise BridgeError("a function under torch.func changes its argument in place", fix="change a .clone() of it")
    return results


def _run_watched(func: Callable[..., Any], args: Any, argnums: Any, has_aux: bool) -> tuple[Any, Any, list[Any]]:
    """Run `func` on copies of the arguments at `argnums`. Returns those, its results, and a list of its `aux`."""
    chosen = args if argnums is None else pick_arguments(args, argnums)
    _differentiable(chosen, "an input")
    with torch.enable_grad():
        copies = pytree.tree_map(torch.clone, chosen)
        given = copies if argnums is None else replace_arguments(args, copies, argnums)
        results = _run_unchanged(pytree.tree_leaves(copies), lambda: func(*given))
    if has_aux and not (isinstance(results, tuple) and len(results) == 2):
        raise BridgeError("with has_aux, the function must return a pair", fix="return (result, aux)")
    results, *aux = results if has_aux else [results]
    _differentiable(results, "a result")
    return copies, results, _returned(aux)


def vjp(func: Callable[..., Any], *primals: Any, argnums: Any = None, has_aux: bool = False) -> tuple[Any, ...]:
    inputs, results, aux = _run_watched(func, primals, argnums, has_aux)

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        given = _fitted(cotangents, results, "the cotangent")
        found = VJP(pytree.tree_leaves(results), pytree.tree_leaves(inputs), given, False, False)
        return _like(inputs[0] if type(argnums) is int else inputs, found, create_graph is not False)

    return _returned(pytree.tree_map(torch.clone, results)), pull_back, *aux


def grad(func: Callable[..., Any], argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> tuple[Any, Any]:
    value, pull_back, *aux = vjp(lambda *given: func(*given, **kwargs), *args, argnums=argnums, has_aux=has_aux)
    if not isinstance(value, Tensor) or value.ndim or value.is_complex():
        raise BridgeError("torch.func.grad needs a function that returns one real number", fix="use jacrev, or sum it")
    return pull_back(torch.ones((), dtype=value.dtype)), (value, *aux) if has_aux else value


def jvp(func: Any, primals: Any, tangents: Any, argnums: Any, *, strict: bool = False, has_aux: bool) -> Any:
    if not isinstance(primals, tuple):
        raise BridgeError("the primals of jvp must be a tuple", fix="write (x,) for a single one")
    inputs, results, aux = _run_watched(func, primals, argnums, has_aux)
    with torch.enable_grad():
        found = JVP(pytree.tree_leaves(results), pytree.tree_leaves(inputs), _fitted(tangents, inputs, "the tangent"))
    return _returned(results), _like(results, found), *aux


def _moved(batch: Tensor, source: int, target: int) -> Tensor:
    return batch if source == target else batch.movedim(source, target)  # A register has no such op.


def vmap(func: Any, size: Any, dims: Any, leaves: Any, spec: Any, out_dims: Any, randomness: str, **kwargs: Any) -> Any:
    members = UNBATCH([_moved(x, dim, 0) for x, dim in zip(leaves, dims, strict=True) if dim is not None])
    remaining = iter(members)
    args = pytree.tree_unflatten(
        [x if dim is None else next(remaining) for x, dim in zip(leaves, dims, strict=True)], spec
    )
    results, structure = pytree.tree_flatten(_run_unchanged(members, lambda: func(*args, **kwargs)))
    is_single = structure.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1
    places = list(out_dims) if is_single else broadcast_to_tree(out_dims, structure)
    mapped = list(itertools.compress(results, (place is not None for place in places or ())))
    if places is None or not all(isinstance(result, Tensor) for result in mapped):
        raise BridgeError("the results of a vmap do not fit its out_dims", fix="return a tensor for each of them")
    batches = iter(REBATCH(mapped, members[0], size, randomness))
    pairs = zip(results, places, strict=True)
    return pytree.tree_unflatten(
        [y if place is None else _moved(next(batches), 0, place) for y, place in pairs], structure
    )


def autograd_grad(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    create_graph: bool = False,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    **_: Any,
) -> tuple[Tensor, ...]:
    """`torch.autograd.grad`, as a function mode gets it. The gradient of an input that is not used is zero."""
    given = [None] * len(outputs) if grad_outputs is None else pytree.tree_leaves(grad_outputs)
    if any(x is None and y.numel() != 1 for x, y in zip(given, outputs, strict=False)):
        raise BridgeError("torch.autograd.grad has a result of several elements", fix="sum it, or pass grad_outputs")

    def pull_back(*cotangents: Tensor) -> list[Tensor]:
        ends = _differentiable(outputs, "a result"), _differentiable(inputs, "an input")
        return VJP(*ends, _fitted(cotangents, outputs, "grad_outputs"), not allow_unused, False)

    given = [torch.ones(y.shape, dtype=y.dtype) if x is None else x for x, y in zip(given, outputs, strict=True)]
    with torch.enable_grad():
        return _like(tuple(inputs), (torch.vmap(pull_back) if is_grads_batched else pull_back)(*given), create_graph)


def hessian(func: Callable[..., Any], argnums: Any = 0) -> Callable[..., Any]:
    """Reverse mode twice, since forward mode is built from two reverse passes itself."""
    return torch.func.jacrev(torch.func.jacrev(func, argnums), argnums)

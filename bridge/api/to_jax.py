"""A program as a function of JAX arrays: a primitive whose lowering is a call of the program's `main`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cachetools
import jax
import numpy as np
import torch
from jax import numpy as jnp
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.extend.mlir import deserialize_portable_artifact, ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from bridge import hlo
from bridge.api.program import MAX_PROGRAMS
from bridge.capture.convention import Convention
from bridge.errors import BridgeError
from bridge.ir.context import before, mlir_context
from bridge.ir.dtypes import describe, numpy_dtype, to_numpy
from bridge.ir.walk import main_function, set_operands, terminator
from bridge.lowering import signature
from bridge.runtime.executable import Parameter, Signature, portable_artifact

_ENABLE_X64 = 'call jax.config.update("jax_enable_x64", True), or export the program in 32 bits'
_WIDE = {torch.int64: torch.int32, torch.uint64: torch.uint32}


@dataclasses.dataclass(frozen=True, eq=False)
class _Module:
    """`main` for one set of shapes. JAX may lack 64 bits, so all such numbers cross as pairs of 32."""

    artifact: bytes
    signature: Signature
    results: list[hlo.Spec]


def _in_words(spec: hlo.Spec) -> hlo.Spec:
    words = spec.dtype.itemsize // 4 if spec.dtype.to_real().itemsize == 8 else None
    return hlo.Spec((*spec.shape, *[2] * (words // 2)), torch.uint32) if words else spec


def _joined(words: hlo.Tensor, spec: hlo.Spec) -> hlo.Tensor:
    x = hlo.create("bitcast_convert", hlo.tensor_type(words.shape[:-1], spec.dtype.to_real()), [words])
    return hlo.make_complex(*(hlo.pick(x, x.ndim - 1, k) for k in (0, 1))) if spec.dtype.is_complex else x


def _split(x: hlo.Tensor) -> hlo.Tensor:
    if (spec := _in_words(hlo.Spec(x.shape, x.dtype))).dtype is x.dtype:
        return x
    parts = hlo.stack([hlo.unary("real", x), hlo.unary("imag", x)], x.ndim) if x.dtype.is_complex else x
    return hlo.create("bitcast_convert", spec.type, [parts])


def _module(lowered: Any) -> _Module:
    module = lowered.clone(ip=False).operation
    main = main_function(module)
    block = signature.body(main)
    for position, argument in enumerate(list(block.arguments)):
        spec = hlo.Spec(hlo.Tensor(argument).shape, hlo.Tensor(argument).dtype)
        if _in_words(spec) != spec:
            uses = list(argument.uses)
            argument.set_type(_in_words(spec).type)
            with before(block.operations[0].operation):
                whole = _joined(hlo.Tensor(block.arguments[position]), spec)
            for user, number in [(use.owner, use.operand_number) for use in uses]:
                user.operands[number] = whole.value
    results = list(map(hlo.Tensor, (end := terminator(block)).operands))
    with before(end):
        set_operands(end, [_split(result).value for result in results])
    signature.declare(main, [], [])
    return _Module(portable_artifact(module), Signature.of(lowered), [hlo.Spec(y.shape, y.dtype) for y in results])


_call = Primitive("hlo_bridge_call")
_call.multiple_results = True


@_call.def_abstract_eval
def _result_types(*arguments: Any, module: _Module) -> list[Any]:
    return [jax.core.ShapedArray(spec.shape, numpy_dtype(spec.dtype)) for spec in map(_in_words, module.results)]


def _lower(context: Any, *arguments: Any, module: _Module) -> Any:
    outer = context.module_context
    inner = deserialize_portable_artifact(module.artifact, ir.Context.current)
    types = ir.SymbolTable(inner.operation)["main"].type.results
    name = mlir.merge_mlir_modules(outer.module, "hlo_bridge", inner, dst_symtab=outer.symbol_table)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), list(arguments)).results


mlir.register_lowering(_call, _lower)


def _words(array: Any) -> Any:
    """A NumPy or JAX array as `_in_words` has it."""
    dtype = np.dtype(array.dtype)
    if dtype.itemsize < (16 if dtype.kind == "c" else 8):
        return array
    if isinstance(array, np.ndarray):
        return (
            np.array(array, order="C").reshape(-1).view(np.uint32).reshape(*array.shape, *[2] * (dtype.itemsize // 8))
        )
    parts = jnp.stack([array.real, array.imag], -1) if dtype.kind == "c" else array
    return jax.lax.bitcast_convert_type(parts, jnp.uint32)


def _widened(array: Any) -> Any:
    """A 32-bit integer array as the words of a 64-bit one."""
    high = array >> 31 if array.dtype == jnp.int32 else jnp.zeros_like(array)
    return jax.lax.bitcast_convert_type(jnp.stack([array, high], -1), jnp.uint32)


def _argument(parameter: Parameter, value: Any) -> Any:
    wanted, array = numpy_dtype(parameter.dtype), value if hasattr(value, "dtype") else None
    if isinstance(value, torch.Tensor) or array is None:
        raise BridgeError(f"{parameter.name} is a {type(value).__name__}", fix="pass a JAX or a NumPy array")
    is_narrow = parameter.dtype in _WIDE and array.dtype == numpy_dtype(_WIDE[parameter.dtype])
    if not parameter.fits(array.shape) or not (array.dtype == wanted or is_narrow):
        own = describe(parameter.shape, parameter.dtype)
        fix = _ENABLE_X64 if jax.dtypes.canonicalize_dtype(wanted) == array.dtype != wanted else f"pass {own}"
        raise BridgeError(f"{parameter.name} is {array.dtype}{list(array.shape)}, but the program takes {own}", fix=fix)
    return _widened(jnp.asarray(array)) if is_narrow else _words(np.asarray(array) if np.isscalar(array) else array)


def _seed(seed: Any) -> Any:
    if isinstance(seed, int):
        return _words(np.array(seed % 2**64, np.uint64))
    if getattr(seed, "shape", None) != () or not jnp.issubdtype(seed.dtype, jnp.integer):
        raise BridgeError("the program draws random numbers, and needs one integer for that", fix="pass seed=0")
    return (
        _words(jnp.asarray(seed)) if jnp.asarray(seed).dtype.itemsize == 8 else _widened(jnp.asarray(seed, jnp.int32))
    )


def _result(words: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """The array, and whether JAX's own dtype holds its values."""
    wanted = numpy_dtype(dtype)
    if dtype.to_real().itemsize < 8:
        return words, True
    if jax.dtypes.canonicalize_dtype(wanted) == wanted:
        parts = jax.lax.bitcast_convert_type(words, numpy_dtype(dtype.to_real()))
        return jax.lax.complex(parts[..., 0], parts[..., 1]) if dtype.is_complex else parts, True
    if dtype not in _WIDE:
        raise BridgeError(f"the program returns {dtype}, which JAX would round to 32 bits", fix=_ENABLE_X64)
    low = jax.lax.bitcast_convert_type(words[..., 0], numpy_dtype(_WIDE[dtype]))
    return low, (_widened(low) == words).all()


def _report(known: Signature, status: Any, fits: Any) -> None:
    known.require_success(*np.array(status).view(np.int64).reshape(-1).tolist())
    if not fits:
        raise BridgeError("an integer result does not fit in JAX's 32 bits", fix=_ENABLE_X64)


class JaxFunction:
    """What `Exported.to_jax` returns. `lowered(shapes)` gives the `stablehlo` stage for arguments of those shapes."""

    def __init__(
        self,
        convention: Convention,
        parameters: Sequence[Parameter],
        weights: Mapping[str, torch.Tensor],
        lowered: Callable[[Sequence[Sequence[int]]], Any],
        *,
        is_dynamic: bool,
    ) -> None:
        self.__name__ = "hlo_bridge"
        self._convention, self._parameters, self._lowered = convention, parameters, lowered
        with jax.ensure_compile_time_eval():
            self._weights = [jnp.array(_words(to_numpy(weight))) for weight in weights.values()]
        self._for_shapes = cachetools.cached(cachetools.FIFOCache(MAX_PROGRAMS))(self._compile)
        if not is_dynamic:
            self._for_shapes(tuple(parameter.shape for parameter in parameters))

    def _compile(self, shapes: Any) -> tuple[_Module, Callable[..., Any]]:
        with mlir_context():
            module = _module(self._lowered(shapes))
        return module, jax.jit(jax.custom_batching.sequential_vmap(functools.partial(_call.bind, module=module)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A program's own argument of that name is the first to get it.
        own = self._convention.signature.parameters if self._convention.signature else {}
        seed = None if "seed" in list(own)[len(args) :] else kwargs.pop("seed", None)
        arrays = self._convention.flatten(args, kwargs)
        inputs = list(map(_argument, self._parameters, arrays))
        shapes = [*(array.shape for array in arrays), *(weight.shape for weight in self._parameters[len(arrays) :])]
        module, run = self._for_shapes(tuple(shapes))
        known = module.signature
        words = run(*inputs, *self._weights, *([_seed(seed)] if known.has_seed else []))
        status = words.pop() if known.has_status else np.zeros((2, 2), np.uint32)
        pairs = [_result(array, spec.dtype) for array, spec in zip(words, module.results, strict=False)]
        fits = functools.reduce(jnp.logical_and, [flag for _, flag in pairs if flag is not True] or [True])
        if isinstance(status, jax.core.Tracer) or isinstance(fits, jax.core.Tracer):
            io_callback(functools.partial(_report, known), None, status, fits)
        else:
            _report(known, status, fits)
        flat, count = [array for array, _ in pairs], len(pairs) - len(known.written)
        returned = self._convention.results.fill(flat[:count])
        if not known.written:
            return returned
        return *(returned if type(returned) is tuple else () if returned is None else (returned,)), *flat[count:]

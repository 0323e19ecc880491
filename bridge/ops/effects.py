"""The `bridge` dialect: run-time checks and random draws, before a pass threads the status and the seed."""

from __future__ import annotations

import builtins

import torch

from bridge import hlo
from bridge.errors import BridgeError, bridge_error_like
from bridge.ops.registry import build_op, declare_op

CHECK, DRAW = "bridge.check", "bridge.draw"
GET_STATE, SET_STATE = "bridge.random_state", "bridge.set_random_state"
EFFECTS = (CHECK, DRAW, GET_STATE, SET_STATE)
# SplitMix64's increment and multipliers, as signed 64-bit numbers.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_SIGNIFICAND_BITS = {torch.float64: 53, torch.float32: 24, torch.float16: 11, torch.bfloat16: 8}


def failure(message: str, error: str, value: int) -> BridgeError:
    """The exception for a failed check."""
    kind = getattr(builtins, error, None)
    kind = kind if isinstance(kind, type) and issubclass(kind, Exception) else RuntimeError
    return bridge_error_like(kind)(message.replace("{}", str(value), 1))


@torch.library.custom_op("bridge::check", mutates_args=())
def _check(ok: torch.Tensor, value: torch.Tensor | None, message: str, error: str) -> None:
    if not ok:
        raise failure(message, error, 0 if value is None else int(value))


@torch.library.custom_op("bridge::draw", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _draw() -> torch.Tensor:
    return new_seed()


@torch.library.custom_op("bridge::counting", mutates_args=())
def counting(counter: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """`counter < count`. As a loop's whole test, it marks a loop whose first carry counts up from zero."""
    return counter < count


def _verify_state(state: hlo.Tensor) -> None:
    if repr(state) != "i64[]":
        raise BridgeError("it takes a tensor<i64>")


def _verify_check(ok: hlo.Tensor, value: hlo.Tensor | None, message: str, error: str) -> None:
    if repr(ok) != "bool[]" or (value is not None and repr(value) != "i64[]"):
        raise BridgeError("it takes a tensor<i1> and perhaps a tensor<i64>")


_check.register_fake(lambda ok, value, message, error: None)
_draw.register_fake(lambda: torch.empty((), dtype=torch.int64))
counting.register_fake(lambda counter, count: counter.new_empty((), dtype=torch.bool))
# With these a backward program repeats the draws of a region. They have no meaning in eager.
_library = torch.library.Library("bridge", "FRAGMENT")
_library.define("random_state() -> Tensor")
_library.define("set_random_state(Tensor state) -> ()")
torch.library.register_fake("bridge::random_state", lambda: torch.empty((), dtype=torch.int64), lib=_library)
torch.library.register_fake("bridge::set_random_state", lambda state: None, lib=_library)
declare_op(torch.ops.bridge.set_random_state, verify=_verify_state)
declare_op(_check, verify=_verify_check)


def require(holds: torch.Tensor, message: str, error: type[Exception] = RuntimeError) -> None:
    """In torch ops: make the call raise unless `holds`, a 0-d bool, is true. It raises `error`'s built-in base."""
    name = next(kind.__name__ for kind in error.__mro__ if kind.__module__ == "builtins")
    torch.ops.bridge.check(holds, None, message.replace("{}", "{ }"), name)


def new_seed() -> torch.Tensor:
    """A call's seed, from torch's generator."""
    return torch.empty((), dtype=torch.int64, device="cpu").random_()


def check(ok: hlo.Tensor, message: str, *, value: hlo.Tensor | None = None, error: type = RuntimeError) -> None:
    """Make the call raise unless every element of `ok` is true. `{}` in `message` shows an offending `value`."""
    dims = range(ok.ndim)
    if value is not None:
        value = hlo.convert(value, torch.int64)
        if dims:
            value = hlo.reduce("maximum", hlo.select(ok, hlo.extreme(torch.int64, largest=False), value), dims)
    build_op(_check, [], hlo.reduce("and", ok, dims), value, message, error.__name__)


def mix(state: hlo.Tensor) -> hlo.Tensor:
    """SplitMix64's output function. It is plain integer arithmetic, so every target draws the same numbers."""
    state = (state ^ (state >> 30)) * _MULTIPLIERS[0]
    state = (state ^ (state >> 27)) * _MULTIPLIERS[1]
    return state ^ (state >> 31)


def keys_of_trips(trips: int, draws: int) -> hlo.Tensor:
    """Make at once the draws of a loop that would make so many on each trip. Their keys have shape (draws, trips).

    With a row of those as `keys`, `random_bits` and `random_uniform` give what each trip would have got.
    """
    if not draws:
        return hlo.full((0, trips), 0, torch.int64)
    (state,) = build_op(torch.ops.bridge.random_state, [hlo.tensor_type((), torch.int64)])
    build_op(torch.ops.bridge.set_random_state, [], state + hlo.constant(trips * draws) * STRIDE)
    return mix(state + (hlo.iota((draws, trips), 1) * draws + hlo.iota((draws, trips), 0) + 1) * STRIDE)


def random_bits(shape: hlo.Shape, *, keys: hlo.Tensor | None = None) -> hlo.Tensor:
    """Build a tensor of `shape` with fresh random int64 values. With `keys`, their shape follows it."""
    key = build_op(_draw, [hlo.tensor_type((), torch.int64)])[0] if keys is None else keys
    places = hlo.reshape(hlo.iota([hlo.numel(shape)]), (*shape, *[1] * key.ndim)) if shape else None
    return key if places is None else mix(key + places * STRIDE)


def random_uniform(
    shape: hlo.Shape, dtype: torch.dtype = torch.float64, *, keys: hlo.Tensor | None = None
) -> hlo.Tensor:
    """Build a tensor of `shape` and `dtype` with fresh random values in [0, 1). `keys` are as for `random_bits`."""
    bits = _SIGNIFICAND_BITS[dtype]
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    return hlo.convert(hlo.convert(random_bits(shape, keys=keys) >> (64 - bits), wide) * 2.0**-bits, dtype)

"""Signal processing along the last dimension of a tensor: `from dialects import dsp`."""

import torch

import bridge
from bridge import BridgeError, ext, hlo
from bridge.ext import ir


@torch.library.custom_op("dsp::fir", mutates_args=())
def fir(signal: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
    """Filter `signal` along its last dimension: `out[t]` is the sum of `taps[k] * signal[t - k]`.

    Raises a `BridgeError` unless `taps` is a vector and both have one floating-point dtype.
    """
    _verify_fir(signal, taps)
    windows = torch.nn.functional.pad(signal, (len(taps) - 1, 0)).unfold(-1, len(taps), 1)
    return windows @ taps.flip(0)


@torch.library.custom_op("dsp::decimate", mutates_args=())
def decimate(signal: torch.Tensor, factor: int) -> torch.Tensor:
    """Keep every `factor`-th sample of `signal`, from the first. A `factor` below 1 raises a `BridgeError`."""
    _verify_decimate(signal, factor)
    return signal[..., ::factor].clone(memory_format=torch.contiguous_format)


def _verify_fir(signal: torch.Tensor | hlo.Tensor, taps: torch.Tensor | hlo.Tensor) -> None:
    if signal.ndim == 0 or taps.ndim != 1:
        raise BridgeError("fir takes a signal of one or more dimensions and a vector of taps", fix="reshape them")
    if signal.dtype != taps.dtype or not signal.dtype.is_floating_point:
        raise BridgeError(f"fir got {signal.dtype} and {taps.dtype}", fix="give both one floating-point dtype")


def _verify_decimate(signal: torch.Tensor | hlo.Tensor, factor: int) -> None:
    if signal.ndim == 0 or not isinstance(factor, int) or factor < 1:
        raise BridgeError(f"cannot decimate by {factor}", fix="give a signal and a fixed factor of at least 1")


@fir.register_fake
def _fir_shape(signal: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
    return signal.new_empty(signal.shape)


@decimate.register_fake
def _decimate_shape(signal: torch.Tensor, factor: int) -> torch.Tensor:
    _verify_decimate(signal, factor)
    return signal.new_empty((*signal.shape[:-1], (signal.shape[-1] + factor - 1) // factor))


ext.declare_op(fir, verify=_verify_fir)
ext.declare_op(decimate, verify=_verify_decimate)
ext.hide_frames(__file__)


@bridge.register_lowering(decimate)
def _lower_decimate(signal: torch.Tensor, factor: int) -> torch.Tensor:
    return signal[..., ::factor]


@bridge.register_builder(fir)
def _lower_fir(out: hlo.Spec, signal: hlo.Tensor, taps: hlo.Tensor) -> hlo.Tensor:
    last, count = signal.ndim - 1, taps.type.shape[0]
    padded = hlo.pad(signal, 0, [0] * last + [count - 1], [0] * signal.ndim)

    def add_tap(k: hlo.Tensor, total: hlo.Tensor) -> list[hlo.Tensor]:
        return [total + hlo.pick(taps, 0, k) * hlo.narrow(padded, last, count - 1 - k, out.shape[last])]

    return hlo.for_loop(count, add_tap, [hlo.full(out.shape, 0, out.dtype)])[0]


@bridge.register_pass("dsp-fuse-filters")
def fuse_filters(module: ir.Operation) -> None:
    """Two filters in a row are one filter, whose taps are the first's filtered by the second's."""
    for second in ext.walk(module):
        first = ext.producer(second.operands[0]) if second.name == "dsp.fir" else None
        if first is None or first.name != "dsp.fir" or len(ext.users(first.result)) > 1:
            continue
        inner, outer = ext.arguments_of(first), ext.arguments_of(second)
        with ext.before(second):
            padded = hlo.pad(inner["taps"], 0, [0], [outer["taps"].shape[0] - 1])
            (taps,) = ext.build_op(fir, [padded.type], padded, outer["taps"])
            (fused,) = ext.build_op(fir, [second.result.type], inner["signal"], taps)
        ext.replace(second, [fused.value])
        first.erase()


ext.register_dialect("dsp", optimize=[fuse_filters])

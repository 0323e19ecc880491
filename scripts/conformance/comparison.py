"""Whether a sample's results are eager's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from scripts.conformance.samples import Sample

Results = list[Any]
_UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def _gram(vectors: torch.Tensor) -> torch.Tensor:
    return vectors.mH @ vectors


def _singular(sample: Sample, u: torch.Tensor, s: torch.Tensor, v: torch.Tensor) -> Results:
    v, rank = v if sample.entry.name == "svd" else v.mH, s.shape[-1]
    return [s, (u[..., :rank] * s.unsqueeze(-2)) @ v[..., :rank].mH, _gram(u), _gram(v)]


def _chosen(sample: Sample, values: torch.Tensor, indices: torch.Tensor) -> Results:
    (x, *rest), options = sample.call
    if options.get("stable"):
        return [values, indices]
    position = 1 if sample.entry.name in ("topk", "kthvalue") else 0
    dim = rest[position] if len(rest) > position else options.get("dim", -1)
    picked = x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim)).reshape(values.shape)
    is_unordered = sample.entry.name == "topk" and len(rest) > 3 and not rest[3]
    return [part.sort(dim).values if is_unordered else part for part in (values, picked)]


def _spectrum(values: torch.Tensor) -> torch.Tensor:
    return torch.stack([part.sort().values for part in (values.real, values.imag, values.abs())])


def _eigenpairs(sample: Sample, values: torch.Tensor, vectors: torch.Tensor) -> Results:
    basis = vectors.to(torch.complex128)
    rebuilt = torch.linalg.solve(basis, basis * values.unsqueeze(-2), left=False)
    return [_spectrum(values), rebuilt.to(values.dtype), torch.linalg.vector_norm(vectors, dim=-2)]


_INVARIANTS: dict[str, Callable[..., Results]] = {
    "svd": _singular,
    "linalg.svd": _singular,
    "linalg.eigh": lambda sample, w, v: [w, (v * w.unsqueeze(-2)) @ v.mH, _gram(v)],
    "linalg.eig": _eigenpairs,
    "linalg.eigvals": lambda sample, values: [_spectrum(values)],
    "topk": _chosen,
    "kthvalue": _chosen,
    "mode": _chosen,
    "sort": _chosen,
    "argsort": lambda sample, indices: _chosen(sample, indices, indices)[1:],
}
"""PyTorch leaves open the signs of singular vectors and eigenvectors, the order of `eig`'s values, and which of several
equal values an index names. For these entries, what the results determine is compared."""


def _own_tolerance(entry: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The widest tolerance that PyTorch's test suite declares for this entry on the CPU."""
    declared = []
    for decorator in entry.decorators:
        if getattr(decorator, "device_type", None) in (None, "cpu") and getattr(decorator, "active_if", True):
            for inner in getattr(decorator, "decorators", [decorator]):
                if type(inner).__name__ in ("toleranceOverride", "precisionOverride") and dtype in inner.d:
                    bound = inner.d[dtype]
                    declared.append((getattr(bound, "rtol", 0), getattr(bound, "atol", bound)))
    return {"rtol": max(r for r, _ in declared), "atol": max(a for _, a in declared)} if declared else {}


def _difference(ours: Any, theirs: Any, **tolerance: Any) -> str | None:
    try:
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())
    return None


def _is_rounding(ours: Any, theirs: Any) -> bool:
    """Whether the error is within a thousand roundings of the result's largest element."""
    if not isinstance(theirs, torch.Tensor) or not (theirs.is_floating_point() or theirs.is_complex()):
        return False
    bound = min(1000 * torch.finfo(theirs.dtype).eps, 0.05) * theirs.abs().nan_to_num(0, 0, 0).max().item()
    return _difference(ours, theirs, rtol=0, atol=bound) is None


def _kind(x: Any) -> Any:
    return (tuple(x.shape), x.dtype) if isinstance(x, torch.Tensor) else type(x)


def determined(sample: Sample, results: Results) -> Results:
    invariants = _INVARIANTS.get(sample.entry.name)
    return invariants(sample, *results) if invariants else results


def compare(sample: Sample, dtype: torch.dtype, ours: Results, theirs: Results, *, is_random: bool) -> tuple[str, str]:
    """The verdict (match, inexact or wrong) and the difference."""
    if list(map(_kind, ours)) != list(map(_kind, theirs)):
        return "wrong", f"gives {list(map(_kind, ours))}, not {list(map(_kind, theirs))}"
    if is_random or sample.entry.name in _UNINITIALIZED:
        return "match", ""
    return compare_values(sample, dtype, determined(sample, ours), determined(sample, theirs))


def compare_values(sample: Sample, dtype: torch.dtype, ours: Results, theirs: Results) -> tuple[str, str]:
    verdict, own = ("match", ""), _own_tolerance(sample.entry, dtype)
    for mine, reference in zip(ours, theirs, strict=True):
        if isinstance(reference, str | torch.dtype) and mine == reference:
            continue
        difference = _difference(mine, reference)
        if difference and (not own or _difference(mine, reference, **own)):
            if not _is_rounding(mine, reference):
                return "wrong", difference
            verdict = "inexact", difference
    return verdict

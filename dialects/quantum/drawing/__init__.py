"""Circuits as text and as pictures."""

from __future__ import annotations

import collections
import dataclasses
import os
from pathlib import Path
from typing import Any

from bridge import BridgeError, ext
from dialects.quantum.drawing.circuit import Circuit, read_circuit
from dialects.quantum.drawing.svg import to_svg
from dialects.quantum.drawing.text import to_text


@dataclasses.dataclass(frozen=True)
class Resources:
    """A circuit's number of each gate, and its depth. A loop's body counts once, and so does each arm of a branch."""

    gates: dict[str, int]
    depth: int

    @staticmethod
    def of(circuit: Circuit) -> Resources:
        counts, depths = collections.Counter[str](), [0] * len(circuit.rows)
        for symbol in circuit.symbols:
            if symbol.gate:
                counts[symbol.gate] += 1
                depth = 1 + max(depths[row] for row in symbol.marks)
                for row in symbol.marks:
                    depths[row] = depth
        return Resources(dict(sorted(counts.items())), max(depths, default=0))

    def __str__(self) -> str:
        listed = ", ".join(f"{count} {name}" for name, count in self.gates.items())
        return f"{sum(self.gates.values())} gates, depth {self.depth}" + (f" ({listed})" if listed else "")


@dataclasses.dataclass(frozen=True)
class Drawing:
    """A circuit, with its resources `before` and `after` the passes. `str()` gives text, and a notebook shows SVG."""

    circuit: Circuit
    before: Resources
    after: Resources

    @property
    def _caption(self) -> list[str]:
        return [f"as written: {self.before}", f"optimized:  {self.after}"]

    def __str__(self) -> str:
        return "\n".join([to_text(self.circuit), "", *self._caption])

    def svg(self) -> str:
        """Return the picture as the text of an SVG file."""
        return to_svg(self.circuit, self._caption)

    _repr_svg_ = svg

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .svg picture, or text to a .txt file."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".txt"):
            raise BridgeError(f"cannot draw into {path}", fix="name a .svg or a .txt file")
        ext.write_atomically(path, self.svg() if suffix == ".svg" else f"{self}\n")


def draw(program: Any, stage: str = "hybrid") -> Drawing:
    """Return the `Drawing` of what `bridge.export` gave, or of the latest call of what `bridge.compile` gave.

    `stage` is "hybrid", as written, or "optimized". Any other, or a program with no register, raises a `BridgeError`.
    """
    if stage not in ("hybrid", "optimized"):
        raise BridgeError(f"the {stage} stage has no circuit", fix="use hybrid or optimized")
    if not hasattr(program, "mlir"):
        raise BridgeError("draw takes a captured program", fix="pass bridge.export(f, args)")
    with ext.mlir_context():
        circuits = {
            name: read_circuit(ext.parse_module(program.mlir(name, elide=16))) for name in ("hybrid", "optimized")
        }
    if not circuits[stage].rows:
        raise BridgeError("the program has no quantum register", fix="read its IR with `hlo-bridge export`")
    return Drawing(circuits[stage], Resources.of(circuits["hybrid"]), Resources.of(circuits["optimized"]))

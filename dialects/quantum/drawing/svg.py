"""A circuit as an SVG picture."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree import ElementTree

from dialects.quantum.drawing.circuit import Circuit, Symbol
from dialects.quantum.ir.records import CONTROL, CROSS, NOT

_ROW, _LETTER, _BOX, _GAP, _TOP = 40, 8, 26, 12, 50
_INK, _GATE, _READOUT, _REGION = "#222", "#e3ecfa", "#fdf0d5", "#a33"


class _Canvas:
    def __init__(self) -> None:
        style = {"font-family": "monospace", "font-size": "13", "text-anchor": "middle"}
        self.root = ElementTree.Element("svg", style, xmlns="http://www.w3.org/2000/svg")

    def add(self, tag: str, text: str | None = None, /, **attributes: object) -> None:
        given = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(self.root, tag, given).text = text

    def line(self, x1: float, y1: float, x2: float, y2: float, stroke: str = _INK, **style: object) -> None:
        self.add("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=stroke, **style)

    def mark(self, label: str, x: float, y: float, fill: str) -> None:
        if label in (CONTROL, NOT):
            self.add(
                "circle",
                cx=x,
                cy=y,
                r=4 if label == CONTROL else 9,
                fill=_INK if label == CONTROL else "none",
                stroke=_INK,
            )
            self.line(x, y - 9 * (label == NOT), x, y + 9 * (label == NOT))
        elif label == CROSS:
            self.line(x - 6, y - 6, x + 6, y + 6)
            self.line(x - 6, y + 6, x + 6, y - 6)
        else:
            width = _width(label)
            self.add("rect", x=x - width / 2, y=y - _BOX / 2, width=width, height=_BOX, rx=3, fill=fill, stroke=_INK)
            self.add("text", label, x=x, y=y + 4)

    def symbol(self, symbol: Symbol, x: float, bottom: float) -> None:
        if symbol.title:
            self.add("text", symbol.title, x=x, y=_TOP - 28, fill=_REGION)
            self.line(x, _TOP - 20, x, bottom + 20, _REGION, stroke_dasharray="4 3")
            return
        self.line(x, _TOP + _ROW * min(symbol.marks), x, _TOP + _ROW * max(symbol.marks))
        for row, label in symbol.marks.items():
            self.mark(label, x, _TOP + _ROW * row, _GATE if symbol.gate else _READOUT)


def _width(label: str) -> int:
    return max(_BOX, _LETTER * len(label) + 10)


def to_svg(circuit: Circuit, caption: Sequence[str]) -> str:
    columns, left = circuit.columns(), max(map(_width, circuit.rows)) + _GAP
    widths = [
        max(_width(text) for s in column for text in (s.title or "", *s.marks.values())) + _GAP for column in columns
    ]
    right, bottom = left + sum(widths) + _GAP, _TOP + _ROW * (len(circuit.rows) - 1)
    width, height = max(right, *map(_width, caption)) + _GAP, bottom + 40 + 18 * len(caption)
    canvas = _Canvas()
    canvas.root.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    canvas.add("rect", width=width, height=height, fill="white")
    for row, name in enumerate(circuit.rows):
        canvas.add("text", name, x=left / 2, y=_TOP + _ROW * row + 4)
        canvas.line(left, _TOP + _ROW * row, right, _TOP + _ROW * row)
    for column, size in zip(columns, widths, strict=True):
        for symbol in column:
            canvas.symbol(symbol, left + _GAP / 2 + size / 2, bottom)
        left += size
    for number, text in enumerate(caption):
        canvas.add("text", text, x=_GAP, y=bottom + 44 + 18 * number, text_anchor="start")
    return ElementTree.tostring(canvas.root, encoding="unicode") + "\n"

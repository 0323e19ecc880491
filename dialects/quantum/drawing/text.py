"""A circuit in box-drawing characters."""

from __future__ import annotations

from dialects.quantum.drawing.circuit import Circuit, Symbol

WIDTH = 120


def _column(symbols: list[Symbol], count: int) -> list[str]:
    """A title line, and then a line for each row with one between each two."""
    title = symbols[0].title or ""
    width = max([len(title), *(len(label) for symbol in symbols for label in symbol.marks.values())]) + 2
    cells = ["╫" if title else "", "║" if title else ""] * count
    for symbol in symbols if not title else ():
        for line in range(2 * min(symbol.marks), 2 * max(symbol.marks) + 1):
            cells[line] = "│" if line % 2 else symbol.marks.get(line // 2, "┼")
    return [
        f"{title:^{width}}",
        *(f"{cell:{' ' if line % 2 else '─'}^{width}}" for line, cell in enumerate(cells[:-1])),
    ]


def to_text(circuit: Circuit) -> str:
    margin = max(map(len, circuit.rows)) + 1
    labels = [" " * margin, *(f"{text:<{margin}}" for row in circuit.rows for text in (row, ""))][:-1]
    pages = [labels]
    for symbols in circuit.columns():
        column = _column(symbols, len(circuit.rows))
        if len(pages[-1][0]) + len(column[0]) > WIDTH and pages[-1] is not labels:
            pages.append(labels)
        pages[-1] = [left + right for left, right in zip(pages[-1], column, strict=True)]
    return "\n\n".join("\n".join(line.rstrip() for line in page).lstrip("\n") for page in pages)

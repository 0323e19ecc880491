"""The coverage tables of the manual."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from pathlib import Path

from scripts.conformance.judge import Outcome

_START, _END = "<!-- coverage: written by `make conformance` -->", "<!-- end of coverage -->"
_COLUMNS = ("match", "inexact", "refused", "error", "wrong", "crash")


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def totals(outcomes: Sequence[Outcome]) -> str:
    rows = [_row("dtype", "entries", *_COLUMNS, "share that match", "samples run"), _row(*["---"] * 10)]
    for dtype in dict.fromkeys(outcome.dtype for outcome in outcomes):
        counted = [o for o in outcomes if o.dtype == dtype and o.verdict != "unexportable" and not o.is_random]
        verdicts = collections.Counter(outcome.verdict for outcome in counted)
        samples = sum(count for o in counted for verdict, count in o.samples.items() if verdict != "unexportable")
        share = f"{verdicts['match'] / max(len(counted), 1):.1%}"
        rows.append(_row(dtype, len(counted), *(verdicts[column] for column in _COLUMNS), share, samples))
    return "\n".join(rows)


def _shortfalls(outcomes: Sequence[Outcome]) -> str:
    dtypes = collections.defaultdict(list)
    for outcome in outcomes:
        if outcome.verdict not in ("match", "unexportable"):
            dtypes[outcome.verdict, outcome.name].append(outcome.dtype)
    names = collections.defaultdict(list)
    for (verdict, name), listed in sorted(dtypes.items()):
        names[verdict, ", ".join(listed)].append(f"`{name}`")
    rows = [_row(*key, ", ".join(listed)) for key, listed in sorted(names.items())]
    return "\n".join([_row("verdict", "dtypes", "entries"), _row(*["---"] * 3), *rows])


def write_tables(page: Path, outcomes: Sequence[Outcome], command: str) -> None:
    """Replace what lies between the page's two markers."""
    before, rest = page.read_text().split(_START)
    parts = [f"From `{command}`:", totals(outcomes), "The entries that fall short, random ones included:"]
    text = "\n\n".join([_START, *parts, _shortfalls(outcomes), _END])
    page.write_text(before + text + rest.split(_END)[1])

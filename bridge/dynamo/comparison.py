"""Where two recordings differ: in the graphs that Dynamo made, or only in what each backend decomposed them to."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import os
from collections.abc import Iterator, Mapping

from bridge.dynamo.records import GraphRecord, read_recording

_MAX_SHOWN = 12


def _only_in(first: Mapping[str, int], second: Mapping[str, int]) -> str:
    extra = (collections.Counter(first) - collections.Counter(second)).most_common()
    more = f" and {len(extra) - _MAX_SHOWN} more kinds" if len(extra) > _MAX_SHOWN else ""
    return ", ".join(f"{count} {op}" for op, count in extra[:_MAX_SHOWN]) + more or "nothing"


def _differences(stage: str, first: Mapping[str, int], second: Mapping[str, int]) -> Iterator[str]:
    if first == second:
        yield f"  {stage}: the same {sum(first.values())} ops"
        return
    yield f"  {stage}: {sum(first.values())} ops against {sum(second.values())}"
    yield f"    only in the first:  {_only_in(first, second)}"
    yield f"    only in the second: {_only_in(second, first)}"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two recordings side by side, as `compare` returns them. It prints as a report."""

    pairs: list[tuple[GraphRecord | None, GraphRecord | None]]
    """The graphs for the same piece of code, side by side; None where a recording has no such graph."""

    @property
    def same_dynamo_graphs(self) -> bool:
        """Whether both backends got graphs for the same code, with the same ops."""
        return all(first and second and first.ops == second.ops for first, second in self.pairs)

    def __str__(self) -> str:
        counts = [sum(pair[side] is not None for pair in self.pairs) for side in (0, 1)]
        verdict = "the same" if self.same_dynamo_graphs else "different"
        lines = [f"Dynamo handed over {verdict} graphs: {counts[0]} and {counts[1]}."]
        for first, second in self.pairs:
            if first and second:
                lines.append(f"{first.folder} and {second.folder}  {first.function} ({first.cause})")
                lines += _differences("from Dynamo", first.ops, second.ops)
                if first.decomposed_ops is not None and second.decomposed_ops is not None:
                    lines += _differences("decomposed", first.decomposed_ops, second.decomposed_ops)
            elif alone := first or second:
                lines.append(f"{alone.folder} only in the {'first' if first else 'second'}  {alone.function}")
                lines.append(f"  {alone.cause}{alone.reason and ': '}{alone.reason}\n  at {alone.cause_at}")
        return "\n".join(lines)


def compare(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> Comparison:
    """Match the graphs of two recordings by the code that they cover, in order."""
    left, right = read_recording(first), read_recording(second)
    first_keys, second_keys = (
        [(record.function, record.starts_at, record.ends_at) for record in side] for side in (left, right)
    )
    pairs: list[tuple[GraphRecord | None, GraphRecord | None]] = []
    for kind, a, a_end, b, b_end in difflib.SequenceMatcher(None, first_keys, second_keys, False).get_opcodes():
        if kind == "equal":
            pairs += zip(left[a:a_end], right[b:b_end], strict=True)
        else:
            pairs += [(record, None) for record in left[a:a_end]] + [(None, record) for record in right[b:b_end]]
    return Comparison(pairs)

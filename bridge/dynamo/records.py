"""A recording on disk: a numbered folder for each graph, and an index that says why each exists."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import fx

from bridge.adapters import dynamo
from bridge.dynamo.nodes import op_name, region_of
from bridge.dynamo.pictures import draw
from bridge.errors import BridgeError, SourceLine, innermost_user_line, summary
from bridge.support.files import write_atomically

_RECORD = "record.json"
_GUARD_LINE = re.compile(r"#\s+(\S+\.py):(\d+) in ")


@dataclasses.dataclass
class GraphRecord:
    """What a recording holds of one graph: where it starts and ends, why Dynamo cut it there, and its ops."""

    folder: str
    backend: str
    function: str
    starts_at: str
    """The source line at which the function begins, or resumes."""
    cause: str
    """`first call`, `graph break` or `recompile`."""
    reason: str
    """Dynamo's words for the break before the graph, or the guard that failed."""
    cause_at: str
    ends_with: str
    """`return`, or Dynamo's words for the break that ends the graph."""
    ends_at: str
    ops: dict[str, int]
    decomposed_ops: dict[str, int] | None = None
    """Those of the first program made from the graph, if the backend shows them."""


def _op_names(graph: fx.Graph) -> Iterator[str]:
    for node in graph.nodes:
        if node.op.startswith("call"):
            yield op_name(node)
        elif (region := region_of(node)) is not None:
            yield from _op_names(region.graph)


def _count_ops(module: fx.GraphModule) -> dict[str, int]:
    return dict(sorted(collections.Counter(_op_names(module.graph)).items()))


def _break(found: Any) -> tuple[str, str]:
    lines = [SourceLine(frame.filename, frame.lineno or 0) for frame in found.user_stack]
    where = innermost_user_line(lines) or (lines[-1] if lines else "")
    first, *rest = (line.strip() for line in found.reason.strip().splitlines() or [""])
    return " ".join([first, *(f"({line[13:]})" for line in rest if line.startswith("Explanation: "))][:2]), str(where)


def _explain(folder: str, backend: str, module: fx.GraphModule) -> GraphRecord:
    code = dynamo.frame_being_compiled()
    name, start = (code.co_name, SourceLine(code.co_filename, code.co_firstlineno)) if code else ("graph", None)
    cause, reason, where = "first call", "", ""
    if start and (resumed := re.fullmatch(rf"(?:{dynamo.RESUMED})+(.+?)(?:_at_(\d+))+", name)):
        name, start, cause = resumed[1], SourceLine(start.file, int(resumed[2])), "graph break"
        ending = getattr(module, "compile_subgraph_reason", None)
        for found in (found for found in dynamo.graph_breaks() if found is not ending):
            if any((frame.filename, frame.lineno) == start for frame in found.user_stack):
                reason, where = _break(found)
    if guard := dynamo.recompile_reason():
        lines = [*_GUARD_LINE.findall(guard), *re.findall(r'File "([^"]+)", line (\d+)', guard)]
        where = str(innermost_user_line(SourceLine(file, int(line)) for file, line in lines) or "")
        cause, reason = "recompile", re.sub(r"^\S*\d+/\d+\S*: ", "", guard.splitlines()[0]).partition("  #")[0].strip()
    ending = getattr(module, "compile_subgraph_reason", None)
    end = _break(ending) if ending is not None and ending.graph_break else ("return", "")
    begin = str(start or "")
    return GraphRecord(folder, backend, name, begin, cause, reason, where or begin, *end, _count_ops(module))


def _numbered(root: Path) -> list[tuple[int, str]]:
    return sorted((int(found[1]), name) for name in os.listdir(root) if (found := re.fullmatch(r"(\d+)", name)))


def new_folder(root: Path) -> Path:
    """The next numbered folder. Creating it claims the number, against other threads and processes too."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(max(_numbered(root), default=(-1,))[0] + 1):
            try:
                (folder := root / f"{number:03}").mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise BridgeError(f"cannot use the folder {root}: {error.strerror}", fix="name a writable folder") from None
    return folder


def read_recording(root: str | os.PathLike[str]) -> list[GraphRecord]:
    """The graphs in a `dump_dir`, in the order in which Dynamo handed them over."""
    try:
        paths = [Path(root, name, _RECORD) for _, name in _numbered(Path(root))]
        return [GraphRecord(**json.loads(path.read_text())) for path in paths if path.exists()]
    except (OSError, ValueError, TypeError) as error:
        fix = "name a folder that dump_dir or a Recorder has filled"
        raise BridgeError(f"{root} is not a recording ({summary(error)})", fix=fix) from None


def _index(records: list[GraphRecord]) -> str:
    lines = []
    for record in records:
        lines += [
            f"{record.folder}  {record.function}: {sum(record.ops.values())} ops, for {record.backend}",
            f"  why:  {record.cause}" + (f": {record.reason}" if record.reason else ""),
            f"        at {record.cause_at}",
            "  ends: "
            + (f"graph break: {record.ends_with}\n        at {record.ends_at}" if record.ends_at else "return"),
        ]
    return "\n".join(lines) + "\n"


def write_graph(module: fx.GraphModule, path: Path, *, picture: bool = True) -> None:
    write_atomically(path.with_suffix(".py"), module.print_readable(print_output=False).rstrip() + "\n")
    if picture:
        draw(module.graph, path)


class GraphFolder:
    """The folder of one graph. It is written before the backend sees the graph, which may change it or fail."""

    def __init__(self, root: Path, backend: str, module: fx.GraphModule) -> None:
        self.path = new_folder(root)
        self._record = _explain(self.path.name, backend, module)
        write_graph(module, self.path / "dynamo")
        self._save()

    def _save(self) -> None:
        write_atomically(self.path / _RECORD, json.dumps(dataclasses.asdict(self._record), indent=1) + "\n")
        write_atomically(self.path.parent / "index.txt", _index(read_recording(self.path.parent)))

    def add_program(self, decomposed: fx.GraphModule) -> Path:
        """A folder for one program that the backend made from the graph. Only the first gets a picture."""
        folder, is_first = new_folder(self.path / "programs"), self._record.decomposed_ops is None
        write_graph(decomposed, folder / "decomposed", picture=is_first)
        if is_first:
            self._record.decomposed_ops = _count_ops(decomposed)
            self._save()
        return folder

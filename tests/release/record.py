"""Wrote `files/`, with the release. Those files are never rewritten: a later release adds a folder of its own.

git worktree add ../release 970092d && cp -r tests/release ../release/tests
cd ../release && python -m tests.release.record
"""

import contextlib
import json
import pickle
import re
import tempfile
import zipfile
from pathlib import Path

import torch

import bridge
from bridge import ext
from bridge.ir.passes import _registry
from dialects import dsp
from dialects import quantum as qu
from tests.release import programs, surface

FILES = Path(__file__).parent / "files"


def write_programs():
    for name, (make, inputs, options) in programs.SAVED.items():
        exported = bridge.export(make(), inputs, **options)
        exported.save(FILES / f"{name}.hlob")
        if name in programs.TEXTS:
            exported.write_mlir(FILES / f"{name}.mlir", programs.TEXTS[name])
    archive = torch.export.export(programs.Circuit(), (programs.values(2),))
    for node in archive.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has this machine's paths.
    with open(FILES / "circuit.pt2", "wb") as file:
        torch.export.save(archive, file)


def write_pickles():
    passes = ["cse", ext.Pass("leave-as-is", programs.leave_as_is)]
    options = {"passes": passes, "keep_whole": [torch.nn.LayerNorm], "dynamic_shapes": [{0: "batch"}]}
    recorder = qu.devices.Recorder(gates=["rz", "sx", "cz"])
    pickles = {
        "network": bridge.compile(programs.network(), target="xla", **options),
        "layers": bridge.compile(programs.layers()),
        "device": bridge.compile(programs.Circuit(), target=recorder, gradient="parameter-shift"),
        "embedding": qu.nn.AmplitudeEmbedding(2),
    }
    for name, value in pickles.items():
        (FILES / f"{name}.pickle").write_bytes(pickle.dumps(value))


def pickled_names():
    """Where a pickle looks for each function and class of the dialects, which a user's module may hold."""
    found = {}
    for module in (qu, qu.nn, qu.devices, dsp):
        for name in surface.public_names(module):
            value = getattr(module, name)
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                pickle.dumps(value)
                found[f"{module.__name__}:{name}"] = f"{value.__module__}:{value.__qualname__}"
    return found


def write_recording(folder):
    with zipfile.ZipFile(FILES / "recording.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and path.suffix not in (".svg", ".png"):
                text = re.sub(r"(/[\w.-]+)+/(?=[\w-]+\.py)", "", path.read_text())  # Without this machine's folders.
                archive.writestr(zipfile.ZipInfo(path.relative_to(folder).as_posix()), text, zipfile.ZIP_DEFLATED)


def write_interface(dumps):
    interface = {
        "names": surface.describe_names(),
        "ops": surface.describe_ops(),
        "flags": surface.describe_flags(),
        "pickled": pickled_names(),
        "lists": {"stages": surface.stages(), "passes": sorted(_registry), "dumps": dumps},
    }
    parts = [
        f"{json.dumps(part)}: {{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "}"
        for part, entries in interface.items()
    ]
    (FILES / "interface.json").write_text("{" + ",\n".join(parts) + "}\n")


if __name__ == "__main__":
    FILES.mkdir(exist_ok=True)
    write_programs()
    write_pickles()
    with tempfile.TemporaryDirectory() as scratch:
        write_interface(programs.write_dumps(Path(scratch)))
        write_recording(Path(scratch) / "dynamo")

"""The first promise: a program written against the release keeps working. `record.py` says what `files/` holds."""

import json
import pkgutil
from pathlib import Path

import pytest

import bridge
from bridge.ir.context import mlir_context
from bridge.ir.passes import run_passes
from tests.release import programs, surface

RELEASED = json.loads((Path(__file__).parent / "files/interface.json").read_text())


def test_public_names_keep_their_parameters():
    assert surface.breaks(RELEASED["names"], surface.describe_names(RELEASED["names"])) == []


@pytest.mark.parametrize("module", surface.MODULES)
def test_a_star_import_gives_what_it_gave(module):
    imported = {}
    exec(f"from {module} import *", imported)
    released = {name for home, _, name in (path.rpartition(".") for path in RELEASED["names"]) if home == module}
    assert released - imported.keys() <= {"draw()"}


def test_torch_ops_keep_their_schemas():
    assert surface.breaks(RELEASED["ops"], surface.describe_ops()) == []


def test_flags_keep_their_meaning():
    assert surface.breaks(RELEASED["flags"], surface.describe_flags()) == []


def test_pickles_find_the_dialects_functions_and_classes():
    for public, home in RELEASED["pickled"].items():
        assert pkgutil.resolve_name(home) is pkgutil.resolve_name(public)


def test_stages_and_passes_keep_their_names():
    assert set(RELEASED["lists"]["stages"]) <= set(surface.stages())
    with mlir_context():
        run_passes(bridge.ext.parse_module("func.func @main() { return }"), RELEASED["lists"]["passes"])


def test_dump_files_keep_their_names(tmp_path):
    assert sorted(set(RELEASED["lists"]["dumps"]) - set(programs.write_dumps(tmp_path))) == []


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("a, b=1", "a, b=1, c=2, *, d=3", True),
        ("a, /, *, b", "z, b=0", True),
        ("a, **options", "a, *, passes=(), **others", True),
        ("**options", "*, " + ", ".join(f"{name}={value}" for name, value in surface.OPTIONS.items()), True),
        ("**options", "*, passes=()", False),
        ("**options", "*, optimize=False, **others", False),
        ("**kwargs", "a=1", False),
        ("a, b", "a", False),
        ("a, b", "b, a", False),
        ("a", "z", False),
        ("a", "a, /", False),
        ("a, b=1", "a, *, b=1", False),
        ("a=1", "a=2", False),
        ("a=1", "a", False),
        ("a", "a, *, b", False),
        ("a, *rest", "a, b=1, *rest", False),
    ],
)
def test_the_check_tells_additions_from_breaks(old, new, is_kept):
    described = [{"f": surface.describe(eval(f"lambda {parameters}: None"))} for parameters in (old, new)]
    assert (surface.breaks(*described) == []) == is_kept


def test_the_check_sees_a_lost_name_member_or_flag():
    names, flags = RELEASED["names"], RELEASED["flags"]
    assert surface.breaks(names, {k: v for k, v in names.items() if k != "bridge.cond"}) == [
        "bridge.cond is gone, or is another kind of thing"
    ]
    emptied = names | {"bridge.Program": names["bridge.Program"] | {"members": {}}}
    assert any("Program.exported is gone" in line for line in surface.breaks(names, emptied))
    assert surface.breaks(flags, flags | {"run --target": flags["export --stage"]})

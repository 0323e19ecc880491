"""The public interface as JSON, and the ways in which a later one can break an earlier one."""

import argparse
import ast
import importlib
import inspect
import re
import textwrap
import types
import typing

import torch

import bridge
from bridge.cli.main import build_parser
from dialects import quantum as qu

MODULES = [
    "bridge",
    *(f"bridge.{name}" for name in ("ext", "hlo", "kernels", "backends", "dynamo", "errors")),
    *(f"dialects.{name}" for name in ("dsp", "quantum", "quantum.nn", "quantum.devices")),
]
OPTIONS = {
    "passes": "()",
    "optimize": "True",
    "allow_custom_calls": "False",
    "dump_dir": "None",
    "dynamic_shapes": "None",
    "keep_whole": "()",
    "gradient": "'adjoint'",
}
"""What the release took as `**options`, with the defaults."""
_MADE_BY_THE_COMPILER = ("Exported", "Program", "CompiledFunction")  # Their constructors take private types.
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def _is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("bridge", "dialects")


def _parameters(function):
    """Each as [name, kind, default], or None if it is no function."""
    if not inspect.isfunction(function := inspect.unwrap(getattr(function, "__func__", function))):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else re.sub(r" at 0x\w+", "", repr(p.default))]
        for p in inspect.signature(function).parameters.values()
    ]


def _instance_attributes(kind):
    tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    stores = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [*inspect.get_annotations(kind), *(node.attr for node in stores if ast.unparse(node.value) == "self")]


def _members(kind):
    found = {}
    for base in filter(_is_ours, reversed(kind.__mro__)):
        found |= dict.fromkeys(_instance_attributes(base))
        found |= {name: _parameters(value) for name, value in vars(base).items()}
    # Python passes an operator's operands by position.
    operators = {name: None for name, value in found.items() if re.fullmatch(r"__[a-z]+__", name) and value}
    calls = ["__call__"] + ["__init__"] * (kind.__name__ not in _MADE_BY_THE_COMPILER)
    for name in ("__init__", "__new__", "__repr__", "__reduce__", "__getattr__", "__setattr__"):
        operators.pop(name, None)
    return operators | {name: value for name, value in found.items() if name[0] != "_" or name in calls}


def describe(value):
    if not isinstance(value, type):
        return {"parameters": _parameters(value)}
    bases = [base.__name__ for base in value.__mro__[1:-1] if base.__module__ == "builtins" or _is_ours(base)]
    abstract = sorted(getattr(value, "__abstractmethods__", ()))
    return {"members": _members(value), "bases": bases, "abstract": abstract}


def public_names(module):
    """`__all__`, or else the names that a module defines or a package gathers."""
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    family = module.__name__.partition(".")[0] if hasattr(module, "__path__") else module.__name__

    def is_own(value):
        home = getattr(getattr(value, "_init_fn", value), "__module__", None)
        is_data = family in ("bridge", "dialects") and not inspect.isroutine(value) and not isinstance(value, type)
        return not isinstance(value, types.ModuleType) and (is_data or str(home).startswith(family))

    return sorted(name for name, value in vars(module).items() if name[0] != "_" and is_own(value))


def describe_names(wanted=None):
    """An entry for each public name, or for each of those `wanted` that still exists."""
    found = {"dialects.quantum.draw()": describe(typing.get_type_hints(qu.draw)["return"])}
    for module in map(importlib.import_module, MODULES):
        paths = [path.rpartition(".") for path in wanted or ()]
        for name in [name for home, _, name in paths if home == module.__name__] or public_names(module):
            if hasattr(module, name):
                found[f"{module.__name__}.{name}"] = describe(getattr(module, name))
    return found


def describe_ops():
    """The dialects' torch ops, which `.pt2` archives and saved programs name."""
    found = {}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith(("quantum::", "dsp::")):
            parameters = [
                [
                    f"{a.name}: {a.real_type}",
                    "KEYWORD_ONLY" if a.kwarg_only else "POSITIONAL_OR_KEYWORD",
                    repr(a.default_value) if a.has_default_value() else None,
                ]
                for a in schema.arguments
            ]
            found[f"{schema.name} -> {', '.join(str(r.type) for r in schema.returns)}"] = {"parameters": parameters}
    return dict(sorted(found.items()))


def describe_flags():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    found = {}
    for command, parser in commands.choices.items():
        positions = iter(range(len(parser._actions)))
        for action in parser._actions:
            for flag in action.option_strings or [f"argument {next(positions)}"]:
                form = [type(action).__name__, action.nargs, action.const, action.default, action.required]
                found[f"{command} {flag}"] = {"form": form, "choices": action.choices and list(action.choices)}
    return found


def stages():
    try:
        bridge.export(torch.neg, (torch.ones(1),)).mlir("?")
    except bridge.BridgeError as error:
        return error.fix.removeprefix("use one of ").split(", ")


def parameter_breaks(old, new):
    """Why a call that fits the `old` parameters may not mean the same with the `new` ones."""
    if new is None:
        return ["is no longer a function"]
    named, kinds = {p[0]: p for p in new if not p[1].startswith("VAR")}, {p[1] for p in new}
    if ["options", "VAR_KEYWORD", None] in old:
        spelled_out = (name for name in OPTIONS if name in named or "VAR_KEYWORD" not in kinds)
        old = old[:-1] + [[name, "KEYWORD_ONLY", OPTIONS[name]] for name in spelled_out]
    positional, kept, breaks = [p for p in new if p[1] in _POSITIONAL], set(), []
    for position, (name, kind, default) in enumerate(old):
        now = next(iter(positional[position:]), None) if kind in _POSITIONAL else named.get(name)
        kept.add(now and now[0])
        if kind.startswith("VAR"):
            if kind not in kinds or (kind == "VAR_POSITIONAL" and len(positional) != position):
                breaks.append(f"*{name} is gone or has moved")
        elif now is None or (kind != "POSITIONAL_ONLY" and (now[0] != name or now[1] == "POSITIONAL_ONLY")):
            breaks.append(f"{name} is gone, renamed or moved")
        elif default is not None and now[2] != default:
            breaks.append(f"the default of {name} was {default}, and is {now[2]}")
    return breaks + [f"{name} is new and required" for name, p in named.items() if name not in kept and p[2] is None]


def breaks(old, new):
    """One line for each thing in the description `old` that `new` does not keep."""
    found = []
    for name, was in old.items():
        if (now := new.get(name)) is None or was.keys() != now.keys():
            found.append(f"{name} is gone, or is another kind of thing")
            continue
        if was.get("parameters") is not None:
            found += [f"{name}: {line}" for line in parameter_breaks(was["parameters"], now["parameters"])]
        if "members" in was:
            entries = [{f"{name}.{k}": {"parameters": v} for k, v in side["members"].items()} for side in (was, now)]
            found += breaks(*entries)
            found += [f"{name} is no longer a {base}" for base in was["bases"] if base not in now["bases"]]
            found += [f"{name}.{method} is newly abstract" for method in {*now["abstract"]} - {*was["abstract"]}]
        if "form" in was:
            has_choices = now["choices"] is None or {*(was["choices"] or [None])} <= {*now["choices"]}
            found += [] if was["form"] == now["form"] and has_choices else [f"{name} was {was}, and is {now}"]
    return found

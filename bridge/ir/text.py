"""Printing modules for people."""

from __future__ import annotations

import re

from torch_mlir import ir

STRING = r'"(?:[^"\\\n]|\\.)*"'
# Strings come first so that users' text is skipped, never rewritten.
_STRING_OR_DIALECT_TYPE = re.compile(rf"{STRING}|!(?!llvm\.|torch\.)\w+\.(\w+)<(?:[^<>\"]|<[^<>\"]*>)*>")


def print_module(
    module: ir.Operation, *, locations: bool = False, elide: int | None = None, is_verified: bool = False
) -> str:
    """The module's text. `elide` leaves out the values of constants with more elements than that."""
    text = module.get_asm(
        enable_debug_info=locations,
        use_local_scope=locations,
        large_elements_limit=elide,
        use_name_loc_as_prefix=True,
        assume_verified=is_verified,
    )
    return _with_type_aliases(text).rstrip() + "\n"


def _with_type_aliases(text: str) -> str:
    """Name each dialect type once at the top: ops defined through IRDL spell out their types at every use."""
    aliases: dict[str, str] = {}

    def abbreviate(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        return aliases.setdefault(match[0], f"!{match[1]}{len(aliases) or ''}")

    body = _STRING_OR_DIALECT_TYPE.sub(abbreviate, text)
    return "".join(f"{alias} = {spelling}\n" for spelling, alias in aliases.items()) + body

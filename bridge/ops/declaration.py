"""What a schema cannot say about an op."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from bridge.ops.opaque import OpaqueType
from bridge.ops.typed_attributes import Attribute


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The arguments of `declare_op`, and those of `region_op`."""

    operands: Mapping[str, OpaqueType] = dataclasses.field(default_factory=dict)
    results: Mapping[int, OpaqueType] = dataclasses.field(default_factory=dict)
    consumes: bool = True
    verify: Callable[..., None] | None = None
    is_random: Callable[..., bool] | None = None
    name: str | None = None
    attributes: Mapping[str, Attribute] = dataclasses.field(default_factory=dict)
    constants: Mapping[str, str] = dataclasses.field(default_factory=dict)
    regions: Sequence[str | None] = ()
    terminator: str | None = None

    @property
    def is_exact(self) -> bool:
        """Whether another tool is to read the op, so that it may have nothing that only this compiler knows."""
        return bool(self.name or self.attributes or self.constants)

    def place(self, argument: str) -> tuple[str, ...]:
        """The name of an argument's attribute, after that of the dictionary that holds it, if any."""
        declared = self.attributes.get(argument)
        return (*filter(None, [declared.within]), declared.name or argument) if declared else (argument,)

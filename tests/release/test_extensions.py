"""Subclasses and dialects that were written for the release. What they call their own wins over a new name of ours."""

import dataclasses

import pytest
import torch

import bridge
from bridge import ext, hlo
from dialects import quantum as qu
from dialects.quantum.devices import Device
from tests.helpers import run_python
from tests.release import surface
from tests.release.test_interface import RELEASED

LIKELY_NAMES = """
    backend build capabilities check compile describe device devices executable is_native key kind load lowered mesh
    method name native options passes pipeline prepare qubits rules run stage supports target _key _lock _name
"""


class Cosines(ext.Target):
    """Turns each sine into a cosine."""

    def lower(self, module):
        for op in ext.walk(module):
            if op.name == "stablehlo.sine":
                with ext.before(op):
                    cosine = hlo.unary("cosine", hlo.Tensor(op.operands[0]))
                ext.replace(op, [cosine.value])


class Bits(Device):
    gates = ("x", "cnot")

    def allocate(self, qubits, seed):
        self.bits = [False] * qubits

    def gate(self, name, wires, angles):
        self.bits[wires[-1]] ^= all(self.bits[wire] for wire in wires[:-1])

    def measure(self, wire):
        return self.bits[wire]

    def expval(self, word):
        return (-1.0) ** sum(bit for bit, letter in zip(self.bits, word, strict=True) if letter == "Z")


class Own:
    """The value of a user's attribute. It can be neither called nor tested."""

    def __bool__(self):
        raise AssertionError("the compiler took a user's attribute for its own")


def plain(kind, _):
    return kind()


def with_own_attributes(kind, released):
    """Also unhashable, and with a constructor that does not call its base's."""
    new = {name for name in dir(kind) if name[0] != "_"} - {*vars(kind), *RELEASED["names"][released]["members"]}
    own = dict.fromkeys([*LIKELY_NAMES.split(), *new], Own())
    subclass = dataclasses.make_dataclass("Users", [(name, Own) for name in own], bases=(kind,))
    target = subclass(**own)
    subclass.__setattr__ = refusing(own)
    return target


def refusing(own):
    def set_attribute(self, name, value):
        assert name not in own, f"the compiler replaced a user's attribute {name}"
        vars(self)[name] = value

    return set_attribute


@pytest.mark.parametrize("make", [plain, with_own_attributes])
def test_a_target_with_only_lower(make):
    target, x = make(Cosines, "bridge.ext.Target"), torch.randn(3)
    torch.testing.assert_close(bridge.compile(torch.sin, target=target)(x), x.cos())
    torch.testing.assert_close(bridge.export(torch.sin, (x,)).compile(target)(x), x.cos())


@pytest.mark.parametrize("make", [plain, with_own_attributes])
def test_a_device_with_the_released_methods(make):
    def program(flips):
        q = bridge.cond(flips, lambda q: qu.x(q, 0), None, (qu.alloc(3),))
        q, bit = qu.measure(qu.swap(q, 0, 2), 2)
        return bit, qu.expval(q, "ZIZ")

    compiled = bridge.compile(program, target=make(Bits, "dialects.quantum.devices.Device"))
    assert [[x.item() for x in compiled(torch.tensor(flips))] for flips in (True, False)] == [[True, -1], [False, 1]]


def test_a_compiled_module_shows_the_attributes_of_its_own():
    released = {*RELEASED["names"]["bridge.CompiledModule"]["members"], "latest", "mlir", "callbacks", "backward"}
    offered = {*dir(bridge.CompiledModule), *dir(bridge.CompiledFunction), *LIKELY_NAMES.split(), "explain", "methods"}
    own = {name: Own() for name in offered - released - {*dir(torch.nn.Module)} if name[0] != "_"}
    module = torch.nn.Tanh()
    vars(module).update(own)
    compiled = bridge.compile(module)
    assert [name for name, value in own.items() if getattr(compiled, name) is not value] == []


DIALECT = """
import sys, torch, bridge

@torch.library.custom_op("acme::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

twice.register_fake(torch.empty_like)
bridge.ext.register_dialect("acme", stages={name: lambda module, name=name: name for name in sys.argv[1:]})
exported = bridge.export(lambda x: twice(x), (torch.ones(1),))
print(*map(exported.mlir, sys.argv[1:]))
"""


def test_a_dialects_stage_wins_over_a_new_one():
    """In a process of its own, since a dialect stays registered."""
    names = sorted({"linalg", "irdl", "qasm2", "decomposed", *surface.stages()} - {*RELEASED["lists"]["stages"]})
    done = run_python("-c", DIALECT, *names)
    assert done.stdout.split() == names, done.stderr

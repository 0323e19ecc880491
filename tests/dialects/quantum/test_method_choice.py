"""Which method a register gets, what rules one out, and each method under the transforms and after saving."""

import math

import pytest
import torch

import bridge
from bridge import BridgeError
from bridge.cli.main import main
from dialects import quantum as qu
from tests.dialects.quantum.circuits import angles, assert_close, with_gradients
from tests.dialects.quantum.test_methods import names, seeded
from tests.helpers import only_in_interop


def word(letters, qubits):
    return letters.ljust(qubits, "I")


def hopping(theta, extra=lambda q: q, qubits=40, **kind):
    """One electron, which hops along the wires. The last has it with the product of the sin² of the half angles."""
    q = bridge.for_loop(
        qubits - 1, lambda i, q: qu.single_excitation(q, theta[i % 2], i, i + 1), qu.x(qu.alloc(qubits, **kind), 0)
    )
    return qu.expval(extra(q), "Z".rjust(qubits, "I"))


def pairs(theta, extra=lambda q: q, qubits=60, **kind):
    q = qu.alloc(qubits, **kind)
    for wire in range(0, qubits, 2):
        q = qu.cnot(qu.ry(q, theta[0], wire), wire, wire + 1)
    return qu.expval_z(qu.rx(extra(q), theta[1], 1), [1, qubits - 1]).sum(-1)


def damped(theta, extra=lambda q: q, qubits=20, **kind):
    return pairs(theta, lambda q: extra(qu.depolarize(q, 0.3, range(qubits))), qubits, **{"mixed": True, **kind})


def patches(theta, extra=lambda q: q, qubits=4, **kind):
    def mixing(q):
        for k in range(8):
            q = qu.cnot(qu.ry(q, theta[k % 2], k % 4), k % 4, (k + 1) % 4)
        return extra(q)

    return pairs(theta, mixing, qubits, batch=256, **kind).mean()


CASES = {
    "sector": (hopping, lambda x: 1 - 2 * (x[0] / 2).sin() ** 40 * (x[1] / 2).sin() ** 38),
    "light-cone": (pairs, lambda x: x[0].cos() * (1 + x[1].cos())),
    "pauli-basis": (damped, lambda x: 0.6 * x[0].cos() * (1 + x[1].cos())),
    "batch": (patches, patches),
}
THETA = torch.tensor([2.9, 3.3], dtype=torch.float64)


@pytest.mark.parametrize("method", CASES)
def test_the_structure_picks_the_method_before_and_after_saving(method, tmp_path):
    program, reference = CASES[method]
    exported = bridge.export(torch.func.grad_and_value(program), (THETA,))
    exported.save(tmp_path / "program.hlob")
    loaded = bridge.load(tmp_path / "program.hlob")
    assert_close(loaded(THETA), torch.func.grad_and_value(reference)(THETA))
    assert names(loaded) == [method]


def spread(q):
    for wire in range(11):
        q = qu.cnot(qu.ry(q, 0.3, 11 - wire), 11 - wire, 10 - wire)
    return q


@pytest.mark.parametrize(
    ("method", "extra", "obstacle"),
    [
        ("sector", lambda q: qu.rx(q, 0.1, 3), "rx on wire 3 does not conserve"),
        ("sector", lambda q: qu.measure(q, 11, postselect=1)[0], "it has a postselection"),
        ("light-cone", lambda q: qu.prepare(qu.cnot(q, 2, 3), [0.6, 0.8], 3), "prepare"),
        ("pauli-basis", lambda q: qu.measure(q, 0, postselect=1)[0], "it has a postselection"),
        ("batch", lambda q: qu.measure(q, 0, postselect=1)[0], "it has a postselection"),
    ],
)
def test_one_op_rules_a_method_out(method, extra, obstacle):
    def program(theta):
        return CASES[method][0](theta, extra, 12 if method in ("sector", "light-cone") else 4)

    compiled = bridge.compile(program)
    assert_close(compiled(THETA), program(THETA))
    assert method not in names(compiled)
    with pytest.raises(BridgeError, match=f"the method {method} cannot run .*{obstacle}") as caught:
        bridge.compile(program, method=method)(THETA)
    assert caught.value.where.file == __file__


def test_what_no_method_holds_is_refused_with_what_it_needs():
    def ladder(q, turn=qu.t):
        for wire in (*range(59), *range(58, -1, -1)):
            q = qu.cnot(turn(qu.h(q, wire), wire), wire, wire + 1)
        return q

    with pytest.raises(BridgeError, match=r"needs .*iB(.|\n)*not light-cone") as caught:
        bridge.compile(lambda theta: pairs(theta, ladder))(THETA)
    assert "stim" not in str(caught.value)
    with pytest.raises(BridgeError, match='target="stim"'):
        bridge.compile(lambda: qu.measure(ladder(qu.alloc(60), qu.s), 0)[1])()
    with pytest.raises(BridgeError, match="magic"):
        bridge.compile(pairs, method="magic")(THETA)


@pytest.mark.parametrize("method", ["sector", "light-cone"])
def test_an_angle_that_is_nan_gives_nan(method):
    assert bridge.compile(CASES[method][0])(torch.tensor([math.nan, 0.3], dtype=torch.float64)).isnan()


def measured(q):
    return qu.measure(q, 1)[0]


TRANSFORMS = {
    "hessian": torch.func.hessian,
    "vmap": lambda program: lambda theta: torch.vmap(program)(torch.stack([theta, 2 * theta])),
    "average": lambda program: qu.average(lambda theta: program(theta, measured)),
    "mixed": lambda program: lambda theta: program(theta, mixed=True),
}
GRID = {
    "hessian": {},
    "vmap": {"sector", "light-cone", "batch", "pauli-basis"},
    "average": {},
    "mixed": {"pauli-basis"},
}
"""The methods that work under each. The others lead to the dense one, and are refused by name if they are forced."""


@pytest.mark.parametrize(
    ("transform", "method"),
    [
        pytest.param(transform, method, marks=[] if (row + column) % 4 == 1 else [only_in_interop])
        for row, transform in enumerate(TRANSFORMS)
        for column, method in enumerate(CASES)
    ],
)
def test_a_transform_works_under_a_method_or_is_refused_by_name(transform, method):
    program = TRANSFORMS[transform](lambda *args, **kind: CASES[method][0](*args, qubits=4, **kind))
    if (transform, method) == ("average", "batch"):
        with pytest.raises(BridgeError, match="average cannot measure a register with a batch"):
            bridge.compile(program)(THETA)
        return
    expected, forced = program(THETA), bridge.compile(program, method=method)
    assert_close(bridge.compile(program)(THETA), expected)
    if method in GRID[transform]:
        assert_close(forced(THETA), expected)
        assert names(forced) == [method]
    else:
        with pytest.raises(BridgeError, match=f"the method {method} cannot run"):
            forced(THETA)


def chain(theta):
    def shot():
        q, bits = qu.ry(qu.alloc(12), theta[0], 0), []
        for wire in range(11):
            q, bit = qu.measure(qu.cnot(qu.rx(q, theta[1] / 5, wire + 1), wire, wire + 1), wire)
            q = bridge.cond(bit, lambda q, wire=wire: qu.h(q, wire + 1), None, (q,))
            bits.append(bit)
        return torch.stack(bits)

    return qu.shots(shot, 400)()


def test_shots_keep_their_draws_on_xla_and_through_the_command_line(tmp_path, capsys):
    tree = bridge.compile(chain)
    bits = seeded(tree, THETA)
    assert names(tree) == ["tree"]
    assert torch.equal(seeded(bridge.compile(chain, target="xla"), THETA), bits)
    assert (bits[1:, 1] != bits[:-1, 1]).sum() > 100  # They are not sorted by their branches.
    bridge.export(chain, (THETA,)).save(path := tmp_path / "chain.mlir")
    assert torch.equal(seeded(bridge.load(path), THETA), bits)
    assert main(["run", str(path), "--input", "[2.9, 3.3]", "--explain"]) == 0
    assert "tree" in "".join(capsys.readouterr())


def test_a_copy_of_a_prepared_register_starts_each_shot():
    def program(theta):
        q = spread(qu.ry(qu.alloc(12), theta[0], 0))
        return qu.shots(lambda: qu.expval_z(measured(qu.h(measured(q.clone()), 1)), [0, 1]), 200)()

    assert_close(*(seeded(bridge.compile(program, method=method), THETA) for method in ("auto", "dense")))


def test_a_wide_model_trains():
    theta, compiled = angles(2).requires_grad_(), bridge.compile(pairs)
    assert_close(with_gradients(compiled, theta), with_gradients(CASES["light-cone"][1], theta))


def repetition(p, correct=qu.x):
    """A bit flip on wire 0 of 200, which its copy on wire 1 reveals and feedback undoes."""

    def shot():
        q, flipped = qu.measure(qu.cnot(qu.bit_flip(qu.alloc(200), p, 0), 0, 1), 1)
        q, coin = qu.measure(qu.h(q, 199), 199)
        q = bridge.cond(flipped ^ coin, lambda q: correct(q, 0), None, (q,))
        return flipped, coin, qu.measure(q, 0)[1]

    return qu.shots(shot, 20_000)()


def test_shots_with_pauli_feedback_are_one_call_of_stims_sampler():
    program = bridge.compile(repetition, target="stim")
    for p in (0.1, 0.4):
        flipped, coin, last = found = seeded(program, chance := torch.tensor(p, dtype=torch.float64))
        assert torch.equal(last, coin)
        assert [flipped.double().mean(), coin.double().mean()] == pytest.approx([p, 0.5], abs=0.015)  # 4 deviations.
        assert_close(seeded(program, chance), found, 0)
    assert names(program) == ["stim"] and "scf.for" not in program.mlir("runtime")
    assert not torch.equal(program(chance)[1], coin)
    with pytest.raises(BridgeError, match="probability"):
        program(torch.tensor(1.5, dtype=torch.float64))


def test_other_feedback_runs_on_the_stim_device_and_says_why():
    def program():
        def shot():
            q, bit = qu.measure(qu.h(qu.alloc(1), 0), 0)
            return bit, qu.expval(bridge.cond(bit, lambda q: qu.h(q, 0), None, (q,)), "Z")

        return qu.shots(shot, 20)()

    bits, z = (compiled := bridge.compile(program, target="stim"))()
    assert torch.equal(z, (~bits).double())
    assert names(compiled) == ["device"] and compiled.methods[0].reason

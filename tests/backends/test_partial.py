"""Backends that keep a dialect or lack some ops, and finding a fault in one."""

import pytest
import torch
import transformers
from torch import Tensor, nn
from torch.testing import assert_close

import bridge
from bridge import BridgeError, ext
from bridge.backends import first_difference
from dialects import quantum as qu
from tests.backends.test_backends import interpreting, pytorchs_own, register, table
from tests.helpers import assert_matches_eager, custom_op, op_names

aten = torch.ops.aten
X = torch.randn(3, 4)
NUMPY = {"to_array": lambda x: x.contiguous().numpy()}


@custom_op("partial::scale")
def scale(x: Tensor, factor: float) -> Tensor:
    return x * factor


@custom_op("partial::join")
def join(xs: list[Tensor]) -> Tensor:
    return torch.cat(xs)


ext.declare_op(scale, name="part.Scale", attributes={"factor": "f32"})
ext.declare_op(join, name="part.Join")
bridge.register_lowering(scale)(scale._init_fn)
scale.register_autograd(
    lambda context, y: (scale(y, context.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)


def own_compiler(seen, fused_error=0):
    """Knows the two ops, and nothing else."""

    def compile_module(module):
        seen.append(str(module))
        block = ext.main_function(module).regions[0].blocks[0]
        *ops, end = ext.operations(block)
        places = {value: k for k, value in enumerate([*block.arguments, *(op.result for op in ops)])}
        steps = [(op.name, [places[x] for x in op.operands], ext.arguments_of(op).get("factor")) for op in ops]
        returned = [places[x] for x in end.operands]

        def run(*values):
            values = list(values)
            for name, operands, factor in steps:
                given = [values[k] for k in operands]
                values.append(given[0] * factor if name == "part.Scale" else torch.cat(given))
            return [values[k] + fused_error * (len(steps) > 1) for k in returned]

        return run

    return compile_module


def test_a_compiler_gets_the_ops_that_it_keeps_with_their_attributes():
    target = register(compiler=own_compiler(seen := []), keeps=["part"])
    assert_matches_eager(lambda x, y: join([scale(x, 0.5), y]), X, X[:1], target=target)
    assert '"part.Scale"(%arg0) {factor = 5.000000e-01 : f32}' in seen[0]
    assert "tuple" not in seen[0] and "custom_call" not in seen[0]


def test_a_compiler_with_two_ops_runs_a_whole_program_and_its_gradient():
    def program(x, row):
        y = scale(scale(x.sin(), 2.0), 0.25) + scale(x, 4.0)[row]
        y = bridge.for_loop(2, lambda i, y: scale(y.cos(), 0.5), y)
        return join([y.detach(), y[:1].detach()]).sum() * y * qu.expval(qu.rx(qu.alloc(1), y[0, 0], 0), "Z").float()

    target = register(compiler=own_compiler(seen := []), keeps=["part"], fallback="cpu")
    compiled, x, row = bridge.compile(program, target=target), X.clone().requires_grad_(), torch.tensor(1)
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (compiled(x, row), program(x, row))))
    assert compiled.placement[target] == ["part.Join", "part.Scale"] and compiled.callbacks == []
    assert {"stablehlo.sine", "stablehlo.while", "native kernels"} < set(compiled.placement["cpu"])
    assert 3 in [op_names(text).count("part.Scale") for text in seen]  # Groups are as large as they can be.
    with pytest.raises(IndexError):
        compiled(x, torch.tensor(3))


def test_supports_adds_ops_and_composites():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4))
    names = ["stablehlo.dot_general", "module.LayerNorm"]
    target = register(compiler=interpreting, fallback="cpu", supports=names, **NUMPY)
    compiled = assert_matches_eager(model, X, target=target, keep_whole=[nn.LayerNorm])
    assert compiled.placement[target] == sorted(names) and "stablehlo.tanh" in compiled.placement["cpu"]


def test_a_compiler_of_stablehlo_leaves_a_call_back_to_the_cpu():
    target = register(compiler=interpreting, fallback="cpu", **NUMPY)
    with pytest.warns(bridge.CallbackWarning, match="^part.Join"):
        compiled = assert_matches_eager(lambda x: join([x.sin(), x]).cos(), X, target=target)
    assert compiled.placement == {target: ["stablehlo.cosine", "stablehlo.sine"], "cpu": ["part.Join"]}


def decoder():
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 50,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **sizes)).eval()
    return lambda ids: model(ids, use_cache=False).logits


IDS = torch.tensor([[3, 1, 4, 1, 5]])


def test_a_table_of_two_ops_runs_a_decoder():
    calls = []
    primitives = {aten.mm.default: lambda out, a, b: calls.append(1) or a @ b, aten.add.Tensor: lambda out, a, b: a + b}
    target = register(primitives=primitives, fallback="cpu")
    compiled = assert_matches_eager(decoder(), IDS, target=target)
    assert len(calls) == 2 * 7 + 1 and compiled.placement[target] == ["aten.add.Tensor", "aten.mm.default"]
    assert "aten.exp.default" in compiled.placement["cpu"] and compiled.callbacks == []


def test_a_table_with_a_fallback_trains_with_regions_and_registers():
    def program(x):
        q = qu.ry(qu.alloc(1), (x * x).sum(), 0)
        y = x * qu.expval(qu.x(q.clone(), 0), "Z").float() * qu.expval(q, "X").float()
        return bridge.for_loop(2, lambda i, y: (y * x).tanh(), y).sum()

    target, x = (
        register(primitives={aten.mul.Tensor: lambda out, a, b: a * b}, fallback="cpu"),
        X.clone().requires_grad_(),
    )
    compiled = bridge.compile(program, target=target)
    assert_close(*((y, torch.autograd.grad(y, x)) for y in (compiled(x), program(x))), atol=1e-4, rtol=1e-4)  # Float32.


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"primitives": {}, "keeps": ["part"]}, "for a compiler"),
        ({"compiler": print, "keeps": "part"}, "must be a list"),
        ({"compiler": print, "keeps": ["stablehlo"]}, "not a dialect that can be kept"),
        ({"compiler": print, "fallback": "xla"}, "cannot fall back"),
        ({"compiler": print, "supports": ["stablehlo.add"]}, "with a fallback"),
    ],
)
def test_options_that_do_not_fit_are_refused(parts, message):
    with pytest.raises(BridgeError, match=message):
        register(**parts)


def test_a_sound_backend_has_no_difference():
    assert first_difference(register(primitives=table()), decoder(), (IDS,)) is None

    def program(x):
        return bridge.for_loop(2, lambda i, y: (y - y.mean()).sum() + nn.functional.dropout(y), x)

    assert first_difference(register(compiler=interpreting, **NUMPY), program, (X,)) is None


@pytest.mark.parametrize("fallback", [None, "cpu"])
def test_a_fault_planted_in_one_op_is_found_under_a_decoder(fallback):
    def product(out, a, b):  # Wrong in one corner of one shape.
        result = a @ b
        result[-1, -1] *= 1.01 if b.shape == (64, 32) else 1
        return result

    target = register(primitives=({} if fallback else table()) | {aten.mm.default: product}, fallback=fallback)
    found = first_difference(target, decoder(), (IDS,))
    assert found.op is aten.mm.default and found.module.endswith("layers.0.mlp.down_proj")
    assert "down_proj" in str(found.where) and [x.shape for x in found.inputs] == [(5, 64), (64, 32)]
    assert_close(found.expected, found.inputs[0] @ found.inputs[1])
    assert str(found).startswith("aten.mm.default(f32[5,64], f32[64,32]) differs from eager by up to")


def test_faults_of_other_kinds_are_found():
    def raising(out, x):
        raise ValueError("no cosine")

    def program(x):
        return bridge.for_loop(2, lambda i, y: y.cos(), x.sin())

    found = first_difference(register(primitives=table() | {aten.cos.default: raising}), program, (X,))
    assert found.op is aten.cos.default and "no cosine" in str(found)
    wrong = {aten.cos.default: lambda out, x: pytorchs_own(aten.cos.default)(out, x).double()}
    assert "gives f64[3,4], where eager gives f32" in str(
        first_difference(register(primitives=table() | wrong), program, (X,))
    )


def test_a_fault_of_a_compiler_is_found_even_if_it_needs_two_ops():
    @bridge.register_pass("sine-is-cosine")
    def planted(module):
        for op in ext.walk(module):
            if op.name == "stablehlo.sine":
                with ext.before(op):
                    ext.replace(op, [bridge.hlo.unary("cosine", bridge.hlo.Tensor(op.operands[0])).value])

    target = register(compiler=interpreting, mlir_passes=[planted], **NUMPY)
    assert first_difference(target, lambda x: x.exp().sin() + 1, (X,)).op is aten.sin.default
    fusing = register(compiler=own_compiler([], fused_error=1), keeps=["part"], fallback="cpu")
    found = first_difference(fusing, lambda x: scale(scale(x.sin(), 2.0), 3.0).exp(), (X,))
    assert found.inputs[1] == 3 and "only together with the ops before it" in str(found)

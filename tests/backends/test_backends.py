import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bridge
from bridge import backends
from bridge.adapters.mlir import stablehlo
from bridge.ext import ir
from tests.helpers import ROOT, assert_matches_eager, blamed_code, run_python

aten, prims = torch.ops.aten, torch.ops.prims
names = (f"test-{number}" for number in itertools.count())


def register(**parts):
    return bridge.register_backend(next(names), **parts).name


def pytorchs_own(op):
    """The op's own kernel as a primitive, so that a test sees only what the bridge does around it."""
    takes_dtype = any(argument.name == "dtype" and argument.kwarg_only for argument in op._schema.arguments)
    return lambda out, *args, **kwargs: op(*args, **kwargs, **({"dtype": out.dtype} if takes_dtype else {}))


def table(*without):
    return {op: pytorchs_own(op) for op in backends.primitive_set() if op not in without}


def interpreting(module):
    """StableHLO's reference interpreter as a user's compiler."""
    context, text = module.context, str(module)

    def run(*arrays):
        with bridge.ext.mlir_context():
            given = [ir.DenseElementsAttr.get(array, context=context) for array in arrays]
            results = stablehlo.eval_module(ir.Module.parse(text, context), given)
            return [
                torch.tensor(
                    memoryview(ir.DenseElementsAttr(y)).tolist(), dtype=bridge.ext.torch_dtype(y.type.element_type)
                )
                for y in results
            ]

    return run


def with_compiler(**parts):
    return register(compiler=interpreting, to_array=lambda x: x.contiguous().numpy(), **parts)


@pytest.fixture(scope="module")
def complete():
    return register(primitives=table())


def test_the_numpy_example_runs_a_cnn_in_three_ways():
    done = run_python("examples/numpy_backend.py")
    assert done.returncode == 0, done.stderr
    assert "0 failed, 0 unchecked\nmissing: []" in done.stdout and done.stdout.count("the losses match") == 3
    assert len((ROOT / "examples/numpy_backend.py").read_text().splitlines()) < 300


def test_the_reduction_keeps_values_and_dtypes(complete):
    def f(x, n, w):
        h, b = x.half(), n > 0
        return (
            (n / 4, n // -4, n % -4, n.add(x, alpha=3), 2**x, n < 0.5, n.to(torch.uint8) - 255, h * 1e-6 * 7e4),
            (x.relu(), x.sigmoid(), n.rsqrt(), x.clamp(-0.5, 0.5), n.clamp(max=x), x.isnan(), n.reciprocal()),
            (
                b.sum(),
                b.any(1),
                n.any(),
                n[:0].any(),
                x.mean(),
                h.mean(-1),
                n.max(),
                b.cumsum(0),
                n.to(torch.int8).sum(0),
            ),
            (n.logical_and(x), x.logical_not(), n.logical_xor(b), torch.where(b, n, 0.5), n << 2, torch.cat([n, x])),
            (nn.functional.linear(x, w, w[:, 0]), w @ x[0], x[0] @ x[1], x.softmax(0), torch.full_like(n, 3), x.var(1)),
        )

    assert_matches_eager(
        f, torch.randn(2, 3), torch.tensor([[-11, 0, 4], [11, 3, -4]]), torch.randn(4, 3), target=complete
    )


def test_regions_and_their_gradients_need_no_primitive(complete):
    def f(x, w):
        y = bridge.for_loop(3, lambda i, y: y * w + x[i], x[0])
        return bridge.cond(y > 0, lambda y: y * y, None, (y,))

    inputs = torch.rand(3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    ours, theirs = bridge.compile(f, target=complete)(*inputs), f(*inputs)
    assert_close((ours, torch.autograd.grad(ours, inputs)), (theirs, torch.autograd.grad(theirs, inputs)))


def test_backward_sees_the_forward_draws(complete):
    f = bridge.compile(lambda x: bridge.for_loop(2, lambda i, y: nn.functional.dropout(y), x), target=complete)
    x = torch.ones(64, requires_grad=True)
    y = f(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert set(y.tolist()) == {0, 4} and not torch.equal(y, f(x))


def test_results_are_fresh_and_inputs_are_updated(complete):
    x = torch.ones(2)
    copy = bridge.compile(lambda x: (x.clone(), x.add_(1))[0], target=complete)(x)
    assert copy.tolist() == [1, 1] and x.tolist() == [2, 2]


def test_missing_primitives_are_listed_with_their_lines():
    def f(x):
        y = x.sin()
        return y.exp()

    target, x = register(primitives=table(aten.sin.default, aten.cos.default)), torch.ones(2, requires_grad=True)
    assert "x.sin()" in str(backends.missing_primitives(target, f, (x,))[aten.sin.default])
    assert list(backends.missing_primitives(target, f, (x,), training=True)) == [aten.cos.default, aten.sin.default]
    with pytest.raises(bridge.BridgeError, match="lacks:\n  aten.sin.default\n    at .*x.sin"):
        bridge.compile(f, target=target)(x)


def test_inspection_sees_derivatives_and_custom_gradients_as_they_run():
    class Floor(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.floor())
        backward = staticmethod(lambda context, cotangent: cotangent.tanh())

    def f(x):
        return Floor.apply(x) + torch.func.grad(lambda x: x.sin().sum())(x)

    target, x = register(primitives=table(aten.cos.default, aten.tanh.default)), torch.rand(2, requires_grad=True)
    assert_close(backends.graph_of(f, (x,))(x), [x.cos()])
    assert list(backends.missing_primitives(target, f, (x,))) == [aten.cos.default]
    assert list(backends.missing_primitives(target, f, (x,), training=True)) == [aten.cos.default, aten.tanh.default]


def test_an_op_in_the_table_is_not_decomposed():
    target = register(primitives={aten.gelu.default: lambda out, x, approximate: nn.functional.gelu(x)})
    assert_matches_eager(nn.GELU(), torch.randn(3), target=target)


def test_custom_ops(complete):
    @torch.library.custom_op("for_tables::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halve.register_fake(torch.empty_like)
    f, x = lambda x: halve(x), torch.randn(2)
    assert list(map(str, backends.missing_primitives(complete, f, (x,)))) == ["for_tables.halve.default"]
    assert_matches_eager(f, x, target=register(primitives={halve: lambda out, x: x * 0.5}))
    bridge.register_lowering(halve)(lambda x: x * 0.5)
    assert_matches_eager(f, x, target=complete)


def sine_to_cosine(module):
    for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = torch.cos


@bridge.register_pass("test-negate-to-abs")
def negate_to_abs(module):
    for op in bridge.ext.walk(module):
        if op.name == "stablehlo.negate":
            with bridge.ext.before(op):
                bridge.ext.replace(op, [bridge.hlo.unary("abs", bridge.hlo.Tensor(op.operands[0])).value])


def test_a_transform_reaches_regions():
    target, x = register(primitives=table(aten.sin.default), fx_transforms=[sine_to_cosine]), torch.rand(3)
    f = bridge.compile(lambda x: bridge.cond(x.sum() > 0, torch.sin, None, (x.sin(),)), target=target)
    assert_close(f(x), x.cos().cos())


def test_transforms_and_passes_run_before_a_compiler():
    target, x = with_compiler(fx_transforms=[sine_to_cosine], mlir_passes=[negate_to_abs]), torch.randn(3) * 3
    assert_close(bridge.compile(lambda x: -x.sin(), target=target)(x), x.cos().abs())
    assert_close(torch.compile(lambda x: -x.sin(), backend="bridge", options={"target": target})(x), x.cos().abs())


def test_a_compiler_needs_no_code_for_checks_draws_and_writes():
    def f(x, rows):
        x.mul_(2)
        return x[rows] + torch.rand(1)

    target, results = with_compiler(), []
    for each in (target, "xla"):
        torch.manual_seed(0)
        x = torch.arange(3.0)
        results.append((bridge.compile(f, target=each)(x, torch.tensor([-1])), x))
    assert_close(*results)
    with pytest.raises(IndexError) as caught:
        bridge.compile(f, target=target)(x, torch.tensor([3]))
    assert "x[rows]" in blamed_code(caught.value)
    assert backends.check_conformance(target, [aten.permute.default, aten.flip.default])


def test_conformance_finds_each_kind_of_fault():
    wrong = {
        aten.remainder.Tensor: lambda out, a, b: torch.fmod(a, b),
        aten.maximum.default: lambda out, a, b: torch.fmax(a, b),
        aten.neg.default: lambda out, x: x.neg_(),
        aten.exp.default: lambda out, x: x.double().exp(),
        aten.amax.default: lambda out, x, dims, keepdim: x.amax(dims),
    }
    others = {op: pytorchs_own(op) for op in (aten.mm.default, aten.geqrf.default, aten._to_copy.default)}
    target = register(primitives=wrong | others)
    report = backends.check_conformance(target)
    assert not report and list(report.failed) == list(wrong) and report.unchecked == [aten.geqrf.default]
    assert backends.check_conformance(target, [], samples={aten.geqrf.default: [(torch.randn(3, 3),)]})


def test_a_graph_in_prims():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.LayerNorm(4)), torch.randn(2, 3)
    graph = backends.graph_of(model, (x,), prims=True)
    ops = {node.target for node in graph.graph.nodes if hasattr(node.target, "namespace")}
    assert prims.erf.default in ops and {op for op in ops if op.namespace != "prims"} == {aten.mm.default}
    assert_close(graph(x, *graph.meta["weights"].values())[0], model(x))


def test_a_table_of_prims():
    target = register(primitives={prims.sin.default: lambda out, x: x.sin()}, fx_transforms=[backends.to_prims])
    assert_matches_eager(lambda x: x.sin(), torch.randn(3), target=target)


def drop_result(module):
    module.graph.output_node().args = ([],)


@pytest.mark.parametrize(
    "parts, message",
    [
        ({}, "either primitives or a compiler"),
        ({"primitives": {}, "mlir_passes": ["cse"]}, "no effect"),
        ({"primitives": {aten.add: abs}}, "not one torch op"),
        ({"primitives": {aten.sin.default: lambda out, x: x[0]}}, r"gives the shape \[\]"),
        ({"primitives": {aten.sin.default: lambda out, x: x.double()}}, r"gives f64\[2\]"),
        ({"primitives": {aten.sin.default: lambda x: x}}, "aten.sin.default failed on the backend"),
        ({"primitives": {}, "fx_transforms": [drop_result]}, "changed the graph's results"),
        ({"primitives": {}, "fx_transforms": [lambda module: 1 / 0]}, "ZeroDivisionError"),
        ({"compiler": lambda module: None}, "returned NoneType"),
        ({"compiler": lambda module: lambda x: x}, "does not return main's 1 results"),
    ],
)
def test_mistakes(parts, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.compile(lambda x: x.sin(), target=register(**parts))(torch.ones(2))


def test_a_name_is_taken_once(complete):
    for name in ("cpu", complete):
        with pytest.raises(bridge.BridgeError, match="exists already"):
            bridge.register_backend(name, primitives={})

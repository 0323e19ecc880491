import contextlib
import warnings

import jax.numpy as jnp
import pytest
import torch
from torch import Tensor

import bridge
from bridge import ext, hlo, kernels
from tests.helpers import assert_matches_eager, blamed_code, filecheck

calls_back = pytest.mark.filterwarnings("ignore::bridge.errors.CallbackWarning")
library = torch.library.Library("shop", "FRAGMENT")
log = []


def define(schema, kernel, fake=None, into=library):
    name = schema.partition("(")[0]
    into.define(schema)
    into.impl(name, kernel, "CPU")
    if fake:
        torch.library.register_fake(f"{into.ns}::{name}", fake, lib=into)
    return getattr(getattr(torch.ops, into.ns), name).default


def everything(x, bias, parts, scale, mode, dims, *, flag=False):
    y = x * scale + (0 if bias is None else bias) + sum(parts) + len(mode) + flag
    return y.sum(dims), [y, y.long()]


every_kind = define(
    "every_kind(Tensor x, Tensor? bias, Tensor[] parts, Scalar scale, str mode, int[] dims, *, bool flag=False)"
    " -> (Tensor, Tensor[])",
    everything,
    everything,
)


@calls_back
@pytest.mark.parametrize("lowered", [False, True])
def test_every_kind_of_argument(lowered):
    def program(x, n):
        return every_kind(x, None, [x, -x[0]], 2.5, 'a"b', [0]), every_kind(
            x, x[0], [], n.item(), "", [0, 1], flag=True
        )

    if lowered:
        bridge.register_lowering(every_kind)(everything)
    arguments = torch.randn(2, 3), torch.tensor(3)
    compiled = assert_matches_eager(program, *arguments)
    assert compiled.callbacks == ([] if lowered else ["shop.every_kind"])
    filecheck(compiled.mlir(), 'CHECK: "shop.every_kind"({{.*}}dims = [0], mode = "a\\22b"{{.*}}scale = 2.5')
    first, second = program(*arguments)
    torch.testing.assert_close(
        bridge.parse(compiled.mlir()).compile()(*arguments), (first[0], *first[1], second[0], *second[1])
    )


def scale_kernel(out, x, factor):
    with kernels.loop(x.shape[0]) as i:
        out[i] = x[i] * factor


WAYS = {
    "torch": (bridge.register_lowering, lambda x, factor: x * factor),
    "builder": (bridge.register_builder, lambda out, x, factor: x * hlo.full(out.shape, factor, out.dtype)),
    "jax": (bridge.register_jax, lambda x, factor: jnp.multiply(x, factor)),
    "kernel": (bridge.register_kernel, scale_kernel),
    "callback": (lambda op: lambda function: None, None),
}


@calls_back
@pytest.mark.parametrize("way", WAYS)
def test_the_five_ways_run_in_regions_and_at_dynamic_sizes(way):
    op = define(f"by_{way}(Tensor x, float factor) -> Tensor", torch.mul, lambda x, factor: torch.empty_like(x))
    register, function = WAYS[way]
    register(op)(function)

    def program(x):
        return bridge.for_loop(2, lambda i, y: op(y, 1.5), x)

    compiled = bridge.compile(program, dynamic_shapes=[{0: "n"}])
    for x in (torch.randn(3), torch.randn(5)):
        torch.testing.assert_close(compiled(x), x * 2.25)
    assert compiled.callbacks == (["shop.by_callback"] if way == "callback" else [])
    assert ("custom_call" in compiled.mlir("runtime")) == (way in ("kernel", "callback"))
    if way in ("kernel", "callback"):
        with pytest.raises(bridge.BridgeError, match=f"cannot run shop.by_{way}"):
            bridge.export(program, (x,)).mlir("stablehlo")
        assert "custom_call" in bridge.export(program, (x,), allow_custom_calls=True).mlir("stablehlo")
    elif way == "jax":
        with pytest.raises(bridge.BridgeError, match="needs fixed sizes"):
            compiled.mlir("stablehlo")
    else:
        assert "shop." not in compiled.mlir("stablehlo")


@pytest.mark.parametrize("namespace", ["math", "quant", "func"])
def test_a_namespace_that_mlir_has_gets_a_prefix(namespace):
    @torch.library.custom_op(f"{namespace}::twice", mutates_args=())
    def twice(x: Tensor) -> Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    with pytest.warns(bridge.CallbackWarning, match=f"torch_{namespace}.twice"):
        compiled = assert_matches_eager(lambda x: twice(x), torch.randn(2))
    assert f'"torch_{namespace}.twice"' in bridge.parse(compiled.mlir()).mlir()


@torch.library.custom_op("shop::add_into", mutates_args=("total",))
def add_into(total: Tensor, x: Tensor) -> None:
    total += x


record = define(
    "record(Tensor x, str tag) -> ()", lambda x, tag: log.append((tag, x.sum().item())), lambda x, tag: None
)


@torch.library.custom_op("shop::ordered", mutates_args=())
def ordered(x: Tensor) -> Tensor:
    log.append(("ordered", x.sum().item()))
    return x.clone()


ordered.register_fake(torch.empty_like)
ordered.register_effect(torch._library.effects.EffectType.ORDERED)


@calls_back
def test_a_mutating_op_on_views_and_in_a_branch():
    def program(x, total):
        add_into(total[1], x)
        bridge.cond(x.sum() > 0, lambda: add_into(total[0], x))
        return total * 2

    for x in (torch.ones(2), -torch.ones(2)):
        assert_matches_eager(program, x, torch.randn(2, 2))


@calls_back
@pytest.mark.parametrize("cond", [torch.cond, bridge.cond])
def test_no_op_is_dropped_merged_or_reordered(cond):
    def branch(x):
        record(x, "branch")
        ordered(x * 5)
        return x + 1

    def program(x):
        record(x, "first")
        record(x, "first")
        cond(x.sum() > 0, branch, lambda x: x - 1, (x,))
        bridge.for_loop(2, lambda i, _: record(i, "loop"), None)
        ordered(x)
        return x * 2

    compiled = bridge.compile(program)
    for sign, inside in ((1, [("branch", 1), ("ordered", 5)]), (-1, [])):
        log.clear()
        compiled(torch.tensor([sign * 1.0]))
        assert log == [("first", sign), ("first", sign), *inside, ("loop", 0), ("loop", 1), ("ordered", sign)]


def picky(x):
    if x.sum() < 0:
        raise KeyError("negative")
    return x.clone() if x.sum() else x.double()


@calls_back
def test_an_exception_reaches_the_caller_and_the_next_call_works():
    op = define("picky(Tensor x) -> Tensor", picky, torch.empty_like)
    compiled = bridge.compile(lambda x: bridge.for_loop(2, lambda i, y: op(y), x))
    with pytest.raises(KeyError, match="negative") as caught:
        compiled(-torch.ones(2))
    assert isinstance(caught.value, bridge.BridgeError)
    assert "op(y)" in blamed_code(caught.value)
    with pytest.raises(bridge.BridgeError, match=r"returned f64\[2\], but its fake kernel promised f32\[2\]"):
        compiled(torch.zeros(2))
    assert compiled(torch.ones(2)).tolist() == [1, 1]


def test_an_op_with_no_fake_kernel():
    op = define("unknown_shape(Tensor x) -> Tensor", torch.clone)

    @torch.library.custom_op("shop::also_unknown", mutates_args=())
    def other(x: Tensor) -> Tensor:
        return x.clone()

    for program in (lambda x: op(x), lambda x: other(x)):
        with pytest.raises(bridge.BridgeError, match="has no fake kernel(.|\n)*register_fake") as caught:
            bridge.export(program, (torch.ones(2),))
        assert "lambda x" in blamed_code(caught.value)


def test_a_rule_that_disagrees_with_the_fake_kernel():
    op = define("wrong_rule(Tensor x) -> Tensor", torch.clone, torch.empty_like)
    bridge.register_lowering(op)(lambda x: x.sum())
    with pytest.raises(bridge.BridgeError, match="gives tensor<f32>, but the op gives tensor<2xf32>"):
        bridge.compile(lambda x: op(x))(torch.ones(2))


def test_the_verifier_catches_an_edit():
    with warnings.catch_warnings(action="error"):
        text = bridge.export(lambda x: record(x, "tag"), (torch.ones(2),)).mlir()
    with pytest.raises(bridge.BridgeError, match="attribute tag"):
        bridge.parse(text.replace('"tag"', "3"))


@pytest.mark.parametrize("keeps_values", [False, True])
def test_a_pass_that_may_change_a_differentiated_program_warns(keeps_values):
    @bridge.register_pass("negate-twice", replace=True, keeps_values=keeps_values)
    def negate_twice(module):
        for op in (op for op in ext.walk(module) if op.name == "stablehlo.sine"):
            with ext.before(op):
                ext.replace(op, [(-hlo.unary("sine", -hlo.Tensor(op.operands[0]))).value])

    x = torch.tensor(0.7, requires_grad=True)
    with contextlib.nullcontext() if keeps_values else pytest.warns(bridge.GradientWarning, match="negate-twice"):
        bridge.compile(torch.sin, passes=[negate_twice])(x).backward()
    torch.testing.assert_close(x.grad, x.detach().cos())

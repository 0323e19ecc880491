"""Random programs of views, in-place ops, regions and complex numbers, against eager in values and gradients."""

import random

import pytest
import torch

import bridge
from tests.helpers import seeds

VIEWS = [
    *("{}.t()", "{}[1:]", "{}[..., ::2]", "{}[0]", "{}.diagonal()", "{}.unsqueeze(0)", "{}.reshape(-1)", "{}.real"),
    *("{}.imag", "{}.contiguous()", "{}.unbind()[-1]", "{}.chunk(2)[0]", "{0}.to({0}.dtype)", "{}.squeeze()"),
    *("{0}.expand(2, *{0}.shape)[1]", "{}.unfold(0, 2, 1)[0]", "torch.view_as_real({})", "{}.movedim(0, -1)"),
]
FRESH = [
    "{} * 0.5",
    "{}.sin()",
    "{} * (0.3 + 0.4j)",
    "(1j * {}).exp()",
    "{}.clone()",
    "{0} + {1}.mean()",
    "{}.conj() + 1",
]
IN_PLACE = [
    *("{}.mul_(0.5)", "{0}.add_({1}.mean().real)", "{} -= 1j", "{}[..., 0] = 2", "{}.neg_()", "{0}.copy_({0} * 2)"),
    *("{0}[{0}.real > 0] = -1", "{}.zero_()", "{0}.index_add_(0, torch.tensor([0]), {0}[:1] * 2)"),
    "cond({1}.sum().real > 0, lambda: {0}.mul_(2).sum(), lambda: {0}.sum())",
    "loop(2, lambda i, c: c + {0}.add_(i * 0.1).sum(), {0}.sum() * 0)",
]
REGIONS = [
    "cond({0}.sum().real > 0, lambda: {0} * 2, lambda: {0}.cos())",
    "loop(2, lambda i, c: c * 0.5 + {1}.mean().real * 0.3**i, {0})",
]


def plain_loop(count, body, carry):
    for i in range(count):
        carry = body(i, carry)
    return carry


EAGER = {"cond": lambda test, yes, no: yes() if test else no(), "loop": plain_loop}


def observe(lines, regions, wrap=lambda program: program, seed=0):
    """The results, the inputs after a change of each result, and the gradients."""
    names = ["v0", "v1", *(line.partition(" = ")[0] for line in lines if line.partition(" = ")[0].isalnum())]
    scope = {"torch": torch, **regions}
    exec(
        "def program(v0, v1):\n" + "".join(f"    {line}\n" for line in lines) + f"    return {', '.join(names)}", scope
    )
    generator = torch.Generator().manual_seed(seed)
    leaves = [torch.randn(3, 3, dtype=d, generator=generator).requires_grad_() for d in (torch.float64, torch.cdouble)]
    inputs = [(leaf * 1).t() if seed % 3 == k else leaf * 1 for k, leaf in enumerate(leaves)]
    results = wrap(scope["program"])(*inputs)
    gradients = torch.autograd.grad(sum((y.sin().sum() * (k + 1j)).real for k, y in enumerate(results)), leaves)
    values = [y.detach().clone() for y in results]
    for y in results:
        y.detach().add_(1)
    return values, inputs, gradients


def generate(seed):
    """Each line is kept if eager takes it."""
    rng, lines, count = random.Random(seed), [], 2
    while len(lines) < 9:
        kind = rng.choice([VIEWS, VIEWS, FRESH, IN_PLACE, IN_PLACE, REGIONS])
        line = rng.choice(kind).format(*(f"v{rng.randrange(count)}" for _ in range(2)))
        line = line if kind is IN_PLACE else f"v{count} = {line}"
        try:
            observe([*lines, line], EAGER, seed=seed)
        except (RuntimeError, IndexError, TypeError):
            continue
        lines.append(line)
        count += kind is not IN_PLACE
    return lines


@pytest.mark.parametrize("seed", seeds(6))
def test_values_aliases_and_gradients_follow_eager(seed):
    lines = generate(seed)
    print(*lines, sep="\n")
    try:
        found = observe(lines, {"cond": bridge.cond, "loop": bridge.for_loop}, bridge.compile, seed)
    except bridge.BridgeError as error:
        if "also uses another view of it" not in error.cause:
            raise
        pytest.skip("a region changes one of two overlapping views, which is refused")
    torch.testing.assert_close(found, observe(lines, EAGER, seed=seed), rtol=1e-10, atol=1e-10, equal_nan=True)

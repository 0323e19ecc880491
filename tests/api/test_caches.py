"""Objects as arguments, writes in place, and bundles."""

import dataclasses

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import bridge
from bridge import BridgeError
from tests.helpers import assert_matches_eager, op_names, run_python


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_key_value_heads=1, **sizes)).eval()


PROMPT = torch.tensor([[3, 1, 4, 1]])


@pytest.mark.parametrize("kind", ["static", "growing"])
@torch.no_grad()
def test_a_decoders_cache_is_an_argument(kind):
    model = llama()
    compiled = bridge.compile(model)
    for _ in range(2):
        caches = [
            transformers.StaticCache(model.config, 8) if kind == "static" else transformers.DynamicCache() for _ in "ab"
        ]
        for ids in (PROMPT, PROMPT[:, :1], PROMPT[:, 2:3]):
            ours, theirs = (f(ids, past_key_values=cache) for f, cache in zip((compiled, model), caches, strict=True))
            assert ours.past_key_values is caches[0]
            assert_close((ours.logits, caches[0].layers[0].keys), (theirs.logits, caches[1].layers[0].keys))
    assert len(bridge.explain(compiled).splitlines()) == (2 if kind == "static" else 3)


@dataclasses.dataclass
class State:
    total: torch.Tensor
    seen: list
    scale: float = 2.0

    def add(self, x):
        self.total = self.total + x * self.scale
        self.seen[0] += x


def step(state, x):
    state.add(x)
    return {"state": state, "sum": state.total.sum()}


def test_an_object_is_updated_as_in_eager(tmp_path, monkeypatch):
    x = torch.tensor([1.0, 2.0])
    exported = bridge.export(step, (State(torch.zeros(2), [torch.zeros(2)]), x))
    exported.save(tmp_path / "step.hlob")
    assert "%state_total" in exported.mlir()
    for program in (compiled := bridge.compile(step), exported.compile(), bridge.load(tmp_path / "step.hlob")):
        state = State(torch.zeros(2), [seen := torch.zeros(2)])
        results = [program(state, x) for _ in range(2)]
        assert results[1]["state"] is state and results[1]["sum"] == 12 and state.seen[0] is seen
        assert_close((state.total, seen), (x * 4, x * 2))
    assert compiled(State(torch.zeros(2), [torch.zeros(2)], scale=3.0), x)["sum"] == 9
    monkeypatch.setattr(State, "add", lambda self, x: None)
    assert compiled(State(torch.zeros(2), [torch.zeros(2)]), x)["sum"] == 0


def test_an_object_with_two_names_is_refused():
    state = State(torch.zeros(2), [torch.zeros(2)])
    with pytest.raises(BridgeError, match="appears twice"):
        bridge.compile(lambda a, b: a.total + b.total)(state, state)
    with pytest.raises(BridgeError, match="also reaches it by a name"):
        bridge.compile(lambda a: a.total + state.total)(state)


def at_a_position(cache, k, x):
    cache[1][:, k] = x
    cache[0, 3:5, k + 1] += x[3:5]
    return cache[1, :, k - 1 : k + 2].sum() if isinstance(k, int) else cache[1].sum(0)


WRITES = {
    "nested": at_a_position,
    "fixed": lambda cache, k, x: at_a_position(cache, 7, x),
    "index_copy_": lambda cache, k, x: cache.index_copy_(2, k[None], x.expand(2, 1, 8, 16).transpose(1, 2)).mean(2),
    "rows": lambda cache, k, x: cache.index_put_(
        (torch.tensor([0, 1]), torch.tensor([2, 2]), k + torch.arange(2)), x[:2]
    ).sum(),
    "narrow": lambda cache, k, x: cache.transpose(0, 2).narrow(0, k.item(), 2).mul_(3).sum(),
    "stale": lambda cache, k, x: (old := cache[0, 0, :4].clone(), cache[0, 0, 1].zero_(), cache[0, 0, :4].copy_(old))[
        0
    ],
}


@pytest.mark.parametrize("name", WRITES)
def test_a_small_write_returns_only_what_changes(name):
    inputs = torch.randn(2, 8, 128, 16), torch.tensor(5), torch.randn(8, 16)
    compiled = assert_matches_eager(
        lambda *given: WRITES[name](*given) + 0, *inputs, atol=1e-4, rtol=1e-4
    )  # Long sums.
    assert all(compiled.latest.executable.patches) and compiled.latest.executable.patches


def test_a_write_needs_no_copy_and_a_failed_call_changes_nothing():
    def write(cache, k, x, row):
        cache[:, k] = x
        return cache[row, k].sum() + cache[:, :3].sum()

    cache, compiled = torch.zeros(1024, 4, 64).transpose(0, 1), bridge.compile(write)
    assert compiled(cache, torch.tensor(2), torch.ones(64), torch.tensor(3)) == 64 + 4 * 64
    assert cache.sum() == cache[:, 2].sum() == 4 * 64 and compiled.latest.executable.bytes_needed < cache.nbytes / 20
    with pytest.raises(IndexError):
        compiled(cache, torch.tensor(9), torch.ones(64), torch.tensor(4))
    assert cache.sum() == 4 * 64


GENERATE = """
import sys, torch, bridge
model = bridge.load("decoder.hlob")
for prompt in ([[3, 1, 4, 1]], [[2, 7]]):
    model.reset()
    tokens = [model.prefill(torch.tensor(prompt)).argmax(-1, keepdim=True)]
    while len(tokens) < 4:
        tokens.append(model.decode(tokens[-1]).argmax(-1, keepdim=True))
    print(torch.cat(tokens, 1).tolist())
assert "transformers" not in sys.modules
"""


@torch.no_grad()
def test_a_bundle_generates_in_a_process_without_transformers(tmp_path):
    from examples.decoder_bundle import export_decoder

    model = llama()
    bundle = export_decoder(model, 8)
    bundle.save(tmp_path / "decoder.hlob")
    done = run_python("-c", GENERATE, cwd=tmp_path)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    expected = [str(model.generate(ids, **settings)[:, -4:].tolist()) for ids in (PROMPT, torch.tensor([[2, 7]]))]
    assert done.stdout.splitlines() == expected, done.stderr


def test_a_bundle_shares_weights_and_keeps_its_own_state(tmp_path):
    layer, total = nn.Linear(256, 256), torch.ones(256)
    x = torch.randn(256)
    add = bridge.export(lambda x: total.add_(layer(x).detach()).sum(), (x,), keep_whole=[nn.Linear])
    read = bridge.export(lambda k: layer(total)[k], (torch.tensor(0),), keep_whole=[nn.Linear])
    bundle = bridge.bundle(add=add, read=read)
    text = bundle.mlir("stablehlo")
    assert "@add(" in text and "@read(" in text and op_names(text).count("func.func") == 4 and "bridge.checks" in text
    bundle.compile().add(x)
    bundle.save(tmp_path / "b.hlob")
    assert (tmp_path / "b.hlob").stat().st_size < 1.2 * layer.weight.nbytes
    bundle.reset()
    with torch.no_grad():
        for program in (bundle.compile(), bridge.load(tmp_path / "b.hlob")):
            program.add(x)
            assert_close(program.read(torch.tensor(3)), layer(1 + layer(x))[3])
            program.reset()
            assert_close(program.read(torch.tensor(3)), layer(torch.ones(256))[3])
    assert total.tolist() == [1] * 256
    for entries in ({}, {"f": torch.sin}, {"reset": add}):
        with pytest.raises(BridgeError, match="a bundle"):
            bridge.bundle(**entries)

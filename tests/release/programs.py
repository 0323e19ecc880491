"""The programs in `files/`. The pickles there name this module's classes and functions, so they stay here."""

import torch
from torch import nn

import bridge
from dialects import dsp
from dialects import quantum as qu


def filled(module):
    """The module, with the same weights on every machine."""
    with torch.no_grad():
        for k, weight in enumerate(module.parameters()):
            weight.copy_(torch.arange(weight.numel()).reshape(weight.shape).add(k).sin())
    return module


def values(*shape):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).cos()


def network():
    return filled(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh()))


def layers():
    entangling = [qu.nn.BasicEntanglingLayers(2, 1), qu.nn.StronglyEntanglingLayers(2, 1)]
    return filled(nn.Sequential(qu.nn.AngleEmbedding(2), *entangling, qu.nn.ExpvalZ()))


class Circuit(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.readout = nn.Parameter(values(2)), qu.expval_z

    def forward(self, x):
        q = qu.cnot(qu.ry(qu.h(qu.alloc(2), 1), x[0] * self.weight[0], 0), 0, 1)
        return self.readout(qu.crx(qu.rx(q, self.weight[1], 1), x[1], 1, 0))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3, dtype=torch.complex128))

    def forward(self, x):
        self.total += x
        return self.total * 2, bridge.while_loop(lambda c: c.abs().sum() < 9, lambda c: c * 2, x)


def feedback(angles):
    q, bit = qu.measure(qu.x(qu.alloc(3), 0), 0)
    q = bridge.cond(bit, lambda q: qu.ry(q, angles[0], 1), None, (q,))
    q = bridge.for_loop(2, lambda i, q: qu.cnot(qu.rx(q, angles[i], i), i, i + 1), q)
    return qu.expval(q, [("IZZ", 2.0), ("XYI", 0.5)]), qu.probs(q, [2, 0])


def repeated(angles):
    def shot():
        q, bit = qu.measure(qu.x(qu.alloc(2), 0), 0)
        return bit, qu.expval(qu.ry(q, angles[0], 1), "IZ")

    return qu.shots(shot, 3)()


def filtered(x):
    return dsp.decimate(dsp.fir(x, x[:2]), 2)


def reshaped_in_place(x):
    return (x + 1).reshape(-1).mul_(2)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = filled(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)).eval()

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


def with_a_break(x):
    y = x.sin()
    return y * 2 if y.sum() > 0 else y - 1


def leave_as_is(module):
    """A user's pass."""


# For each file: what makes the program, its inputs, and the options that it was exported with.
SAVED = {
    "network": (network, (values(2, 3),), {"dynamic_shapes": [{0: "batch"}], "keep_whole": [nn.LayerNorm]}),
    "stateful": (Stateful, (values(3),), {}),
    "layers": (layers, (values(2),), {}),
    "feedback": (lambda: feedback, (values(2),), {}),
    "repeated": (lambda: repeated, (values(2),), {}),
    "filtered": (lambda: filtered, (values(6),), {}),
    # The release wrote these two, and then refused to load them.
    "reshaped": (lambda: reshaped_in_place, (values(2, 3),), {}),
    "encoder": (Encoder, (values(1, 3, 4), torch.tensor([[False, False, True]])), {}),
}
TEXTS = {"network": "stablehlo", "stateful": "optimized", "layers": "hybrid", "repeated": "hybrid"}
"""The programs that were also written as IR, each with its stage."""


def write_dumps(folder):
    """Fill a folder with each kind of dump, and return the names of its files."""
    bridge.compile(network(), dump_dir=folder / "classical")(values(2, 3)).sum().backward()
    exported = bridge.export(feedback, (values(2),), dump_dir=folder / "quantum")
    exported.mlir("runtime")
    exported.mlir("stablehlo")
    torch.compiler.reset()
    compiled = torch.compile(with_a_break, backend="bridge", options={"dump_dir": folder / "dynamo"})
    compiled(torch.ones(3, requires_grad=True))
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".svg", ".png"))
    return sorted(path.relative_to(folder).as_posix() for path in files)

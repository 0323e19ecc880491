"""Record the graphs of GPT-J's `generate` for two backends, and compare them.

`python examples/graph_dumps.py FOLDER` compares with Inductor, which needs a C++ compiler; `--other eager` does not.
"""

import argparse
from pathlib import Path

import torch
from torch_compile import generate, small_gptj

import bridge


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--other", default="inductor", help="any backend of torch.compile")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=4)
    options = parser.parse_args()

    for backend in ("bridge", options.other):
        torch.compiler.reset()  # Dynamo remembers which sizes changed, whatever the backend was.
        model = small_gptj(options.layers)
        recorder = bridge.dynamo.Recorder(backend, options.folder / backend)
        model.forward = torch.compile(model.forward, backend=recorder)
        generate(model, options.tokens)
    print((options.folder / "bridge" / "index.txt").read_text())
    print(bridge.dynamo.compare(options.folder / "bridge", options.folder / options.other))


if __name__ == "__main__":
    main()

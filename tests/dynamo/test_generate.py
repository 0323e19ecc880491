import re

from tests.helpers import run_python


def test_the_backend_is_found_with_no_import():
    done = run_python("-c", "import torch; print(torch.compile(lambda x: x + 1, backend='bridge')(torch.ones(1)))")
    assert done.stdout == "tensor([2.])\n", done.stderr


def test_gptj_generates_eagers_tokens():
    done = run_python("examples/torch_compile.py", "--layers=1", "--growing-tokens=70", "--tokens=20")
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"captures=(\d+), programs=(\d+)", done.stdout)
    assert counts == [("3", "6"), ("2", "2"), ("0", "0")]

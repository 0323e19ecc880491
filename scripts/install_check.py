"""Install a wheel, and then the git repository, each into a new environment, and run the README's example there.

The wheel also runs the Python of every docs page.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXPECTED = "0.9553"


def _run(folder: Path, *command: str | Path) -> str:
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def check(source: str, folder: Path) -> None:
    folder.mkdir()
    _run(folder, sys.executable, "-m", "venv", "env")
    _run(folder, "env/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", source)
    (folder / "example.py").write_text(
        re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    )
    printed = _run(folder, "env/bin/python", "example.py")
    _run(folder, "env/bin/hlo-bridge", "export", "example.py:teleport", "--input", "0.3", "-o", "teleport.mlir")
    if EXPECTED not in printed or EXPECTED not in _run(
        folder, "env/bin/hlo-bridge", "run", "teleport.mlir", "--input", "0.3"
    ):
        raise SystemExit(f"{source}: the example does not give {EXPECTED}")
    print(f"{source}: the example runs")


def check_pages(folder: Path) -> None:
    named_by_pages = "iree-base-compiler", "iree-base-runtime", "transformers"
    _run(folder, "env/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", *named_by_pages)
    for page in sorted((ROOT / "docs").glob("*.md")):
        if blocks := re.findall(r"```py(?:thon)?\n(.*?)```", page.read_text(), re.DOTALL):
            (folder / "page.py").write_text("\n".join(blocks))
            _run(folder, "env/bin/python", "page.py")
            print(f"{page.name} runs", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        _run(ROOT, sys.executable, "-m", "build", "--outdir", scratch)
        check(f"{next(scratch.glob('*.whl'))}[pennylane,qasm,stim]", scratch / "from-wheel")
        check_pages(scratch / "from-wheel")
        check(f"git+{ROOT.as_uri()}", scratch / "from-git")


if __name__ == "__main__":
    main()

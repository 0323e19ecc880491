import re

import pytest

from scripts import api_reference
from tests.helpers import ROOT, run_python

PAGES = {
    path.name: path for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
}
SCRIPTS = {
    name: "\n".join(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)) for name, path in PAGES.items()
}


@pytest.mark.parametrize("name", [name for name, script in SCRIPTS.items() if script])
def test_the_python_on_a_page_runs(name, tmp_path):
    (tmp_path / "page.py").write_text(SCRIPTS[name])
    done = run_python("page.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    text = re.sub(r"```.*?```|`[^`]*`", "", PAGES[name].read_text(), flags=re.DOTALL)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        page = PAGES[name].parent / target if target else PAGES[name]
        assert page.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert set(re.findall(r"docs/([\w-]+\.md)", PAGES["README.md"].read_text())) == PAGES.keys() - {
        "README.md",
        "CONTRIBUTING.md",
    }


def test_the_api_reference_is_current_and_every_public_name_has_a_docstring():
    assert api_reference.PAGE.read_text() == api_reference.reference(), "run `make docs`"

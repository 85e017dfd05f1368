"""The generated files, the types and the documentation agree with the code."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support import run_python
from tools.generate import ROOT, generated_files

pytestmark = pytest.mark.native

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_files_are_current():
    for path, content in generated_files().items():
        assert path.read_text() == content, "run `make generate`"


def test_own_tensors_do_not_follow_the_default_tensor_type():
    """It may be CUDA's, which needs a GPU to test."""
    factories = r"torch\.(empty|empty_strided|zeros|ones|full)"
    packages = "native dispatch graph observer capture autograd fusion patching jit"
    for path in (path for package in packages.split() for path in (ROOT / "smallops" / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and re.fullmatch(factories, ast.unparse(node.func)):
                assert "device" in (each.arg for each in node.keywords), f"{path}, line {node.lineno}"


def test_editors_see_the_types(tmp_path):
    program = "import smallops, torch\nreveal_type(smallops.mul(torch.ones(1), 2))\nsmallops.neg('one')\n"
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", str(tmp_path / "program.py")]
    report = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    assert 'Revealed type is "torch._tensor.Tensor"' in report
    assert 'Argument 1 to "neg" has incompatible type' in report


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in (re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings)


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md", "docs/glossary.md"])
def test_the_files_that_a_page_names_exist(page):
    files = [f"/{each.relative_to(ROOT)}" for folder in ("smallops", "tests") for each in (ROOT / folder).rglob("*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", (ROOT / page).read_text()):
        assert any(each.endswith(f"/{name}") for each in files), name


@pytest.mark.parametrize(
    "page", [each for each in PAGES if "```python" in each.read_text()], ids=lambda page: page.name
)
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def test_the_printed_graph_and_plan_are_current(capsys):
    text = (ROOT / "docs" / "architecture.md").read_text()
    example, printed = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", text, re.DOTALL).groups()
    exec(example, {})
    guards = re.compile(r"check\w*\(frame.*")  # they differ between releases of Python and torch
    assert guards.sub("", capsys.readouterr().out) == guards.sub("", printed)


def test_the_ops_that_the_manual_adds_work(tmp_path):
    samples = re.findall(r"```py\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    (tmp_path / "added.py").write_text("".join(samples))
    program = f"""
        import runpy
        from smallops.dispatch.function import OpFunction
        from smallops.ops import OPS
        from smallops.tuning.inputs import Maker
        from tests.support import check

        before = set(OPS)
        runpy.run_path({str(tmp_path / "added.py")!r})
        for name in sorted(OPS.keys() - before):
            for dtype in OPS[name].dtypes:
                args, kwargs = OPS[name].samples(Maker(20, dtype))[0]
                print(name, type(check(OpFunction(OPS[name]), *args, **kwargs)).__name__)
    """
    checked = set(run_python(program, PYTHONPATH=str(ROOT)).stdout.splitlines())
    assert checked == {f"{name} Tensor" for name in ("frac", "frac_", "hardshrink", "trace")}

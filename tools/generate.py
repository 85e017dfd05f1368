"""Writes the type stubs and the op table from the op records, and the reference from docstrings: `make generate`."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

from smallops.dispatch.op import Op
from smallops.dispatch.values import dtype_name
from smallops.ops import OPS
from smallops.ops.functions import namespace
from smallops.ops.registry import EVERY_DTYPE
from smallops.ops.routine import Routine
from tools import reference

ROOT = Path(__file__).parent.parent
TABLE_MARK = "<!-- The rest is written by `make generate`. -->\n"

STUB_HEADER = """\
# Written by `make generate` from the op records.

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Generator, Tensor

{imports}

_Number: TypeAlias = int | float
"""
TOP_LEVEL = """\
from smallops import functional as functional
from smallops import linalg as linalg
from smallops import optim as optim
from smallops import rl as rl
from smallops import thresholds as thresholds
from smallops.dispatch.diagnostics import explain as explain
from smallops.dispatch.diagnostics import profile as profile
from smallops.dispatch.freezing import freeze as freeze
from smallops.fusion.decorator import fuse as fuse
from smallops.jit import kernel as kernel
from smallops.jit import vectorize as vectorize
from smallops.patching.switch import accelerate as accelerate

__version__: str"""
PUBLIC_TYPES = {
    "Number": "_Number",
    "AnyNumbers": "Any",
    "Device": "torch.device | str",
}


class _Text(str):
    """An annotation that prints without quotes."""

    def __repr__(self) -> str:
        return re.sub(r"\w+", lambda word: PUBLIC_TYPES.get(word[0], word[0]), self)


def stub(module: str) -> str:
    functions = []
    for name, function in sorted(namespace(module).items()):
        signature = inspect.signature(function)
        parameters = [each.replace(annotation=_Text(each.annotation)) for each in signature.parameters.values()]
        signature = signature.replace(parameters=parameters, return_annotation=_Text(signature.return_annotation))
        functions.append(f'def {name}{signature}:\n    """{function.__doc__}\n"""\n')
    source = "\n".join([STUB_HEADER.format(imports="" if module else TOP_LEVEL), *functions])
    for step in (["check", "--fix-only", "--quiet"], ["format"]):
        command = [sys.executable, "-m", "ruff", *step, "--stdin-filename", "smallops/stub.pyi"]
        source = subprocess.run(command, input=source, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    return source


def op_table() -> str:
    rows = ["| op | computes | also | dtypes | accuracy |", "| --- | --- | --- | --- | --- |"]
    for name, op in sorted(OPS.items()):
        if op.functional or isinstance(op, Routine) or name.startswith("aten."):
            continue
        forms = ["`out=`"] * ("out" in op.signature.parameters) + [f"`{name}_`"] * (f"{name}_" in OPS)
        cells = [f"`{name}`", op.summary.replace("|", "\\|"), ", ".join(forms), _dtypes(op), op.accuracy.value]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


def _dtypes(op: Op) -> str:
    missing = [dtype for dtype in EVERY_DTYPE if dtype not in op.dtypes]
    if len(missing) > 1:
        return ", ".join(map(dtype_name, op.dtypes))
    return f"all but {dtype_name(missing[0])}" if missing else "all"


def generated_files() -> dict[Path, str]:
    files = {ROOT / "smallops" / f"{module or '__init__'}.pyi": stub(module) for module in ("", "functional", "linalg")}
    for page, text in {ROOT / "docs" / "ops.md": op_table(), ROOT / "docs" / "reference.md": reference.page()}.items():
        introduction, _ = page.read_text().split(TABLE_MARK)
        files[page] = f"{introduction}{TABLE_MARK}\n{text}"
    return files


if __name__ == "__main__":
    for path, content in generated_files().items():
        path.write_text(content)

"""Writes the type stub and the op table from the op records: `make generate`."""

import subprocess
import sys
from pathlib import Path

from smallops.dispatch.op import Op
from smallops.dispatch.values import dtype_name
from smallops.ops import OPS
from smallops.ops.registry import EVERY_DTYPE

ROOT = Path(__file__).parent.parent
TABLE_MARK = "<!-- The rest is written by `make generate`. -->\n"

STUB_HEADER = """\
# Written by `make generate` from the op records.

from typing import Literal, TypeAlias

from torch import Tensor

from smallops.dispatch.diagnostics import explain as explain
from smallops.dispatch.diagnostics import profile as profile

Number: TypeAlias = int | float

__version__: str
"""


class _Text(str):
    """An annotation that prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def stub() -> str:
    functions = []
    for name, op in sorted(OPS.items()):
        parameters = [each.replace(annotation=_Text(each.annotation)) for each in op.signature.parameters.values()]
        signature = op.signature.replace(parameters=parameters, return_annotation=_Text(op.signature.return_annotation))
        functions.append(f'def {name}{signature}:\n    """{op.doc}\n"""\n')
    source = "\n".join([STUB_HEADER, *functions])
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "smallops/__init__.pyi"]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True, cwd=ROOT).stdout


def op_table() -> str:
    rows = ["| op | computes | also | dtypes | accuracy |", "| --- | --- | --- | --- | --- |"]
    for name, op in sorted(OPS.items()):
        if name.endswith("_") and name[:-1] in OPS:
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
    page = ROOT / "docs" / "ops.md"
    introduction, _ = page.read_text().split(TABLE_MARK)
    return {ROOT / "smallops" / "__init__.pyi": stub(), page: f"{introduction}{TABLE_MARK}\n{op_table()}"}


if __name__ == "__main__":
    for path, content in generated_files().items():
        path.write_text(content)

"""Removes each native guard in turn, and checks that a test then fails: `python -m tools.remove_guards [FILE ...]`.

A guard is a condition on which native code refuses a call, a recording or a pooled result. The pool's checks
of attributes and of the class overlap, differently before Python 3.14 and after, so try those on both.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.generate import ROOT

_OF_CALLS = ["tests/native/test_refusals.py", "tests/dispatch/test_plans.py", "tests/native/test_guards.py"]
TESTS = {
    "arguments.py": _OF_CALLS,
    "signature.py": _OF_CALLS,
    "entry.py": _OF_CALLS,
    "pool.py": ["tests/native/test_pool.py"],
    "steps.py": ["tests/dispatch/test_plans.py"],
    "replay.py": ["tests/fusion/test_replay.py"],
}
_REFUSAL = re.compile(r"return (tags\.[A-Z_]+|OVERLAP|STALE|DECLINED|False)$")


def without_each_guard(source: str) -> Iterator[tuple[str, str]]:
    """Yield a description of each guard, and the source without it."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and _REFUSAL.match(ast.unparse(node.body[0])):
            test = node.test
            parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or) else [test]
            for part in parts:
                never = ast.BoolOp(ast.And(), [part, ast.Constant(False)])  # it may have effects that others need
                node.test = ast.BoolOp(ast.Or(), [never if each is part else each for each in parts])
                yield f"line {part.lineno}: {ast.unparse(part)}", ast.unparse(tree)
            node.test = test


def passes(copy: Path, tests: list[str]) -> bool:
    command, environment = [sys.executable, "-m", "pytest", "-x", *tests], {**os.environ, "PYTHONPATH": str(copy)}
    return subprocess.run(command, cwd=copy, env=environment, capture_output=True).returncode == 0


if __name__ == "__main__":
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(ROOT, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*")))
        for name in sys.argv[1:] or TESTS:
            assert passes(copy, TESTS[name]), "the tests must pass with every guard in place"
            source = (path := copy / "smallops" / "native" / name).read_text()
            for description, changed in without_each_guard(source):
                path.write_text(changed)
                survivors += (survived := passes(copy, TESTS[name]))
                print("NOT NOTICED" if survived else "noticed", name, description, flush=True)
            path.write_text(source)
    sys.exit(bool(survivors))

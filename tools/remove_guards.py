"""Removes each guard in turn, and checks that a test then fails: `python -m tools.remove_guards [FILE ...]`.

A guard is a condition on which smallops refuses a call, a recording, a shortcut or a pooled result, or a statement
that has a plan check something. The pool's checks of attributes and of the class overlap, differently before
Python 3.14 and after, so try those on both.
"""

import ast
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401 - the first optimizer imports it

ROOT = Path(__file__).parent.parent

_OF_CALLS = ["native/test_refusals.py", "dispatch/test_plans.py", "native/test_guards.py"]
_OF_STATE = [
    *(f"fusion/test_{each}.py" for each in ("state", "capture", "observer", "effects", "replay", "limits", "stores")),
    "fuzz/test_fuzz.py",
]
_OF_RECORDING = [f"fusion/test_{each}.py" for each in ("refusals", "effects", "staleness", "limits", "capture")]
_OF_RECORDING += [f"fusion/test_{each}.py" for each in ("conversions", "values", "stores", "sizes")]
_OF_TRANSACTIONS = ["fusion/test_errors.py", "fusion/test_other_threads.py"]
TESTS = {  # the first pattern that fits a file, and the tests that should notice, the likeliest first
    "native/runtime/pool.py": ["native/test_pool.py"],
    "native/runtime/steps.py": ["dispatch/test_plans.py"],
    "native/runtime/replay.py": ["fusion/test_replay.py"],
    **{f"native/runtime/{each}.py": _OF_TRANSACTIONS for each in ("journal", "backups", "marks", "commit")},
    "native/runtime/arguments.py": _OF_CALLS,
    "native/runtime/signature.py": _OF_CALLS,
    "native/runtime/entry.py": _OF_CALLS,
    "native/runtime/arrays.py": ["jit/test_kernel.py"],
    "native/runtime/autograd/*.py": ["autograd"],
    "native/runtime/guards.py": _OF_STATE,
    "fusion/capture/python/*.py": _OF_STATE,
    "jit/*.py": ["jit"],
    "fusion/graph/*.py": ["fusion/graph"],
    "fusion/lowering/*.py": ["fusion/graph", *_OF_TRANSACTIONS, "fusion/test_programs.py", "fusion/test_staleness.py"],
    **dict.fromkeys(("fusion/capture/*.py", "fusion/*.py"), _OF_RECORDING),
    "patching/*.py": ["patching"],
    "autograd/*.py": ["autograd"],
    "dispatch/*.py": ["dispatch/test_refusals.py"],
    **{
        f"{folder}/*.py": ["ops/test_refusals.py", "ops/test_solving.py", "ops/test_draws.py"]
        for folder in ("kernels", "ops", "rl/plans")
    },
    "optim/plans.py": ["ops/test_refusals.py"],
}
_REFUSAL = re.compile(
    r"return (tags\.[A-Z_]+|OVERLAP|STALE|DECLINED|False|NotImplemented|(original|super\(kind, self\).__call__)\(.*)$"
    r"|return (HOOKED|ALIASED|PARTIAL|UNUSUAL|TOO_LARGE|UNKNOWN_NODE|_none\(\)|_REFUSALS.*|_WATCHED|_DEBUGGED)$"
    r"|raise Un(recordable|supported)Error|[\w.]+\.give_up\("
)
_CHECK = re.compile(
    r"guards(\.append\(| \+= )|(self\._?|calls\.)?state\.(contents|entry|field|length|special_methods?|result\w*)\("
    r"|(require|check_cast|alike|loop\.check)\("
    r"|checks\.(state|floats|no_nan|in_range|positive)\("
)
# These two pass an exception on. The entry returns null for either verdict, so no test could tell.
_VERDICT = re.compile(r"return DONE if (?!(outcome\.result|report) else FAILED)")
_NEVER, _ALWAYS = (ast.And(), ast.Constant(False)), (ast.Or(), ast.Constant(True))


def without_each_guard(source: str) -> Iterator[tuple[str, str]]:
    """Yield a description of each guard, and the source without it."""
    tree = ast.parse(source)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.If) and _REFUSAL.match(ast.unparse(node.body[0])):
            test = node.test
            for part, node.test in _weakened(test, refuses_if=True):
                yield f"line {part.lineno}: {ast.unparse(part)}", ast.unparse(tree)
            node.test = test
        elif isinstance(node, ast.Return) and _VERDICT.match(ast.unparse(node)):
            value, node.value = node.value, ast.Name("DONE")
            yield f"line {node.lineno}: {ast.unparse(value)}", ast.unparse(tree)
            node.value = value
        elif isinstance(node, ast.Expr | ast.AugAssign) and _CHECK.match(text := ast.unparse(node)):
            value, node.value = node.value, ast.List([])
            yield f"line {node.lineno}: {text}", ast.unparse(tree)
            node.value = value


def _weakened(test: ast.expr, refuses_if: bool) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield each part of a condition that is enough to refuse, and the condition in which it no longer is."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        for part, changed in _weakened(test.operand, not refuses_if):
            yield part, ast.UnaryOp(ast.Not(), changed)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or if refuses_if else ast.And):
        for value in test.values:
            for part, changed in _weakened(value, refuses_if):
                yield part, ast.BoolOp(test.op, [changed if each is value else each for each in test.values])
    else:
        operator, constant = _NEVER if refuses_if else _ALWAYS
        yield test, ast.BoolOp(operator, [test, constant])  # it may have effects that others need


def passes(copy: Path, tests: list[str]) -> bool:
    """Run tests in a forked process, which spares importing torch each time."""

    def run() -> None:
        os.chdir(copy)
        os.environ["PYTHONPATH"], sys.dont_write_bytecode = str(copy), True
        sys.path.insert(0, str(copy))
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        sys.exit(pytest.main(["-x", "--tb=no", *(f"tests/{each}" for each in tests)]))

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join()
    return process.exitcode == 0


if __name__ == "__main__":
    survivors = 0
    os.environ.setdefault("SMALLOPS_CACHE_DIR", str(ROOT / ".cache"))
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(ROOT, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*")))
        package = copy / "smallops"
        patterns = sys.argv[1:] or TESTS
        for path in dict.fromkeys(path for pattern in patterns for path in sorted(package.glob(pattern))):
            tests = next(tests for pattern, tests in TESTS.items() if path.match(pattern))
            guards = list(without_each_guard(source := path.read_text()))
            assert not guards or passes(copy, tests), "the tests must pass with every guard in place"
            for description, changed in guards:
                path.write_text(changed)
                survivors += (survived := passes(copy, tests))
                print("NOT NOTICED" if survived else "noticed", path.relative_to(package), description, flush=True)
            path.write_text(source)
    sys.exit(bool(survivors))

"""Removes each guard in turn, and checks that a test then fails: `python -m tools.remove_guards [FILE ...]`.

One run of the tests first shows which of them reach each guard, and only the likeliest of those are run without it.
Compiled code cannot tell, so its tests are listed here.
"""

import argparse
import importlib.util
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401 - the first optimizer imports it

from tools import guards
from tools.excused_guards import reason_for

ROOT = Path(__file__).parent.parent

_OF_CALLS = ["native/test_refusals.py", "dispatch/test_plans.py", "native/test_guards.py", "dispatch/test_denormals.py"]
_OF_CALLS += ["dispatch/test_freezing.py", "observer/test_observer.py", "observer/test_warnings.py"]
_OF_STATE = [f"observer/test_{each}.py" for each in ("guards", "lifetimes", "state", "stores")]
_OF_STATE += ["capture/test_arrays.py", "capture/test_capture.py", "fusion/test_replay.py"]
_OF_RECORDINGS = ["observer", "capture", "graph", "fusion", "autograd", "patching", "jit"]
_OF_TRANSACTIONS = ["fusion/test_errors.py", "fusion/test_other_threads.py", "capture/test_values.py"]
_OF_OPS = ["ops/test_refusals.py", "ops/test_solving.py", "ops/test_draws.py"]
_OF_HOOKS = [f"patching/test_{each}.py" for each in ("tools", "hot_methods", "recursion")]
TESTS = {  # the first pattern that fits a file, and the tests that should notice, the likeliest first
    "native/runtime/pool.py": ["native/test_pool.py"],
    "native/runtime/steps.py": ["dispatch/test_plans.py"],
    "native/runtime/replay.py": ["fusion/test_replay.py", *_OF_STATE],
    **{f"native/runtime/{each}.py": _OF_TRANSACTIONS for each in ("journal", "backups", "marks", "commit", "paths")},
    **{f"native/runtime/{each}.py": _OF_CALLS for each in ("arguments", "signature", "entry")},
    "native/runtime/jit/*.py": ["jit/test_kernel.py", "jit/test_vectorize.py", "jit/test_seeding.py"],
    **{f"native/runtime/{each}.py": ["native/test_stretches.py"] for each in ("leases", "stretches")},
    "native/abi/openmp.py": ["native/test_splits.py"],
    "native/runtime/autograd/gate.py": ["native/test_stretches.py", "fusion/test_other_threads.py"],
    "native/runtime/autograd/*.py": ["autograd"],
    "native/runtime/guards.py": [*_OF_STATE, "capture/test_capture_parts.py"],
    "native/runtime/view*.py": ["patching/test_views.py"],
    "native/runtime/resizing.py": ["capture/test_sizes.py", "patching/test_many_sizes.py"],
    **{f"native/runtime/{each}.py": _OF_HOOKS for each in ("hooks", "inlining")},
    "native/runtime/draws.py": ["ops/test_draws.py"],
    "native/abi/probe.py": ["native/test_runtime.py"],
    "jit/*.py": ["jit"],
    **{f"{each}/*.py": _OF_RECORDINGS for each in ("graph", "graph/lowering", "observer", "capture", "fusion")},
    "patching/*.py": ["patching"],
    "patching/hook/*.py": ["patching/test_children.py"],
    "autograd/*.py": ["autograd"],
    "dispatch/many_sizes.py": ["patching/test_many_sizes.py"],
    "dispatch/*.py": [
        *(f"dispatch/test_{each}.py" for each in ("refusals", "offload", "plans")),
        "ops/test_refusals.py",
    ],
    "kernels/loops.py": [*_OF_OPS, "jit/test_vectorize.py"],
    **dict.fromkeys(("kernels/*.py", "ops/*.py", "rl/rules/*.py", "optim/rules.py"), _OF_OPS),
    "optim/*.py": ["fusion/test_refusals.py", "observer/test_guards.py", "fusion/test_training.py"],
}
_NATIVE = ("native/", "kernels/")
_MAX_TESTS = 250  # nearly every test reaches some guards
_MAX_SECONDS = 120  # without a guard, a test may never end


def outcome_of(copy: Path, tests: list[str], *options: str, seconds: float | None = _MAX_SECONDS) -> tuple[str, str]:
    """Run tests in a forked process, which spares importing torch. Return the verdict, and the last test that began."""
    progress = copy / "progress"

    class Progress:
        def pytest_runtest_logstart(self, nodeid: str) -> None:
            progress.write_text(nodeid)

    def run() -> None:
        os.chdir(copy)
        os.environ["PYTHONPATH"] = str(copy)
        sys.dont_write_bytecode = False
        sys.path.insert(0, str(copy))
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        os._exit(pytest.main(["--tb=no", "-p", "no:cacheprovider", *options, *tests], plugins=[Progress()]))

    progress.write_text("")
    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join(seconds)
    status = process.exitcode
    process.kill()
    test = progress.read_text()
    return "UNNOTICED" if status == 0 else "TIMEOUT" if status is None else "noticed" if test else "UNRUN", test


def rewrite(path: Path, source: str) -> None:
    path.write_text(source)
    Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)  # it goes by whole seconds and the size


def tests_by_line(copy: Path, names: list[str], log: Path) -> dict[tuple[str, int], list[str]]:
    """Return the tests that reach each guard outside compiled code. The `log` is reused if it is there."""
    found: dict[tuple[str, int], list[str]] = {}
    originals = {name: (copy / "smallops" / name).read_text() for name in names if not name.startswith(_NATIVE)}
    for name, source in originals.items():
        changed, lines = guards.telling(source, name)
        found |= {(name, line): [] for line in lines}
        rewrite(copy / "smallops" / name, changed if lines else source)
    if originals and not log.exists():
        os.environ["SMALLOPS_REACHED"] = str(log.resolve())
        outcome_of(copy, list(dict.fromkeys(test for name in originals for test in _listed_for(name))), seconds=None)
    for name, source in originals.items():
        rewrite(copy / "smallops" / name, source)
    for name, line, test in (each.split("\t") for each in (log.read_text().splitlines() if log.exists() else ())):
        found.get((name, int(line)), []).append(test)
    return found


def unnoticed(copy: Path, name: str, reaching: dict[tuple[str, int], list[str]], done: set[tuple[str, str]]) -> int:
    """Try the removals of one file, except for those that are `done`. Return how many pass."""
    path, count = copy / "smallops" / name, 0
    for line, text, changed in guards.removals(source := path.read_text()):
        if (name, text) in done:
            print(f"noticed {name}:{line} {text}", flush=True)
            continue
        if reason := reason_for(name, text):
            print(f"excused {name}:{line} {text}  # {reason}", flush=True)
            continue
        tests = list(dict.fromkeys(reaching.get((name, line), _listed_for(name))))
        rewrite(path, changed)
        verdict, test = outcome_of(copy, _likeliest_for(name, tests), "-x") if tests else ("UNREACHED", "")
        count += verdict != "noticed"
        print(
            f"{verdict} {name}:{line} {text}" + (f"  # {test}" if test and verdict != "UNNOTICED" else ""), flush=True
        )
    rewrite(path, source)
    return count


def noticed_in(output: str) -> set[tuple[str, str]]:
    """Return the guards that an earlier run noticed. Of two that read alike, both must have been."""
    found = re.findall(r"^(\w+) (\S+):\d+ (.*?)(?:  # .*)?$", output, re.MULTILINE)
    missed = {(name, text) for verdict, name, text in found if verdict != "noticed"}
    return {(name, text) for _, name, text in found} - missed


def _listed_for(name: str) -> list[str]:
    return [f"tests/{each}" for each in next(tests for pattern, tests in TESTS.items() if Path(name).match(pattern))]


def _likeliest_for(name: str, tests: list[str]) -> list[str]:
    """A test of the guard's own package, of refusals or of state is about one guard, where others merely pass it."""
    words = "test_guards", "test_state", "staleness", "refusals", "stores", "effects", "numbers", "capture", "lifetimes"

    def rank(test: str) -> tuple[bool, int]:
        is_elsewhere = not test.startswith(f"tests/{name.partition('/')[0]}") and "::" in test
        return is_elsewhere, next((place for place, each in enumerate(words) if each in test), len(words))

    return sorted(tests, key=rank)[:_MAX_TESTS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=TESTS, help="patterns within the package")
    parser.add_argument("--reached", type=Path, help="a file that keeps which tests reach each guard, for another run")
    parser.add_argument("--after", type=Path, help="the output of an earlier run, whose noticed guards are skipped")
    options = parser.parse_args()
    done = noticed_in(options.after.read_text()) if options.after else set()
    os.environ.setdefault("SMALLOPS_CACHE_DIR", str(ROOT / ".cache"))
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(ROOT, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*")))
        paths = (path for pattern in options.files for path in sorted((copy / "smallops").glob(pattern)))
        names = list(dict.fromkeys(path.relative_to(copy / "smallops").as_posix() for path in paths))
        reaching = tests_by_line(copy, names, options.reached or Path(folder, "reached"))
        return bool(sum(unnoticed(copy, name, reaching, done) for name in names))


if __name__ == "__main__":
    sys.exit(main())

"""Runs other projects' tests without smallops and under `accelerate`, and prints those that differ.

    python -m tools.others_tests --torch FOLDER --sb3 FOLDER --sb3-contrib FOLDER [SUITE ...]

Each folder is a checkout or an unpacked sdist. A test differs if its outcome does, or the warnings that it gives.
"""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.others_plugin import Result, read_results

SUITES = {
    "autograd": ("torch", "test/test_autograd.py"),
    "nn": ("torch", "test/test_nn.py"),
    "transformers": ("torch", "test/test_transformers.py"),
    "module_hooks": ("torch", "test/nn/test_module_hooks.py"),
    "distributions": ("torch", "test/distributions/test_distributions.py"),
    "sb3": ("sb3", "tests"),
    "sb3_contrib": ("sb3_contrib", "tests"),
}
_COLLECTED = Result("collected", {})


def run_pytest(tests: Path, results: Path, *options: str) -> bool:
    """Return whether pytest got to its end, and a test passed. What it prints goes beside the results."""
    command = [sys.executable, "-m", "pytest", str(tests), "-p", "tools.others_plugin", f"--results={results}"]
    command += ["-q", "-p", "no:cacheprovider", "-W", "always", "--disable-warnings", "--tb=short"]
    command += ["-p", "no:logging"]  # its handler raises on what torch's `LoggingTensor` logs
    command += ["--continue-on-collection-errors", *options]
    path = os.pathsep.join(filter(None, (str(Path(__file__).resolve().parent.parent), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONHASHSEED": "0"}
    results.write_text("")
    with tempfile.TemporaryDirectory() as scratch, results.with_suffix(".log").open("w") as log:
        done = subprocess.run(command, cwd=scratch, env=environment, stdout=log, stderr=subprocess.STDOUT)
    return done.returncode in (0, 1) and any(each.outcome == "passed" for each in read_results(results).values())


def differences(expected: Result, found: Result) -> Iterator[str]:
    if expected.outcome != found.outcome:
        yield f"{expected.outcome} without smallops, {found.outcome} with it"
    for warning in sorted({*expected.warnings, *found.warnings}):
        if (before := expected.warnings.get(warning, 0)) != (after := found.warnings.get(warning, 0)):
            yield f"{before} without smallops, {after} with it: {warning}"


def agrees(suite: str, tests: Path, folder: Path, options: argparse.Namespace) -> bool:
    baseline, accelerated = folder / f"{suite}.jsonl", folder / f"{suite}.accelerated.jsonl"
    if not baseline.exists():
        unfinished = baseline.with_suffix(".part")
        if not run_pytest(tests, unfinished, "-k", options.k, f"--seconds={options.seconds}"):
            print(f"{suite}: it does not run even without smallops; see {baseline.with_suffix('.log')}")
            return False
        unfinished.rename(baseline)
    expected = read_results(baseline)
    print(f"{suite}: without smallops,", dict(collections.Counter(each.outcome for each in expected.values())))
    if options.baseline_only:
        return True
    has_finished = run_pytest(tests, accelerated, "-k", options.k, f"--accelerate-as-in={baseline}")
    found = read_results(accelerated)
    differing = {
        test: lines for test in found if (lines := list(differences(expected.get(test, _COLLECTED), found[test])))
    }
    for test, lines in differing.items():
        print(test, *lines, sep="\n    ")
    print(f"{suite}: {len(differing)} of {len(found)} differ" + ("" if has_finished else ", but the run failed"))
    return has_finished and not differing


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all whose folder is given")
    for project in ("torch", "sb3", "sb3-contrib"):
        parser.add_argument(f"--{project}", type=Path, metavar="FOLDER")
    parser.add_argument("-k", default="", help="selects tests, as pytest's does")
    parser.add_argument("--results", type=Path, default="build/others", help="for logs and baselines, which are reused")
    parser.add_argument("--seconds", type=float, default=0, help="make a new baseline of a sample that takes this long")
    parser.add_argument("--baseline-only", action="store_true")
    options = parser.parse_args(arguments)
    available = {
        suite: checkout.resolve() / path
        for suite, (project, path) in SUITES.items()
        if (checkout := vars(options)[project])
    }
    if not available or not available.keys() >= set(options.suites):
        parser.error("each suite must be a known one, and needs its project's folder")
    (folder := options.results.resolve()).mkdir(parents=True, exist_ok=True)
    verdicts = [agrees(suite, available[suite], folder, options) for suite in options.suites or available]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""The pytest plugin of `others_tests`: it picks and seeds the tests, and writes down how each went."""

import collections
import contextlib
import json
import random
import re
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

_DOWNLOADING = {"test_module_backcompat"}
_VARYING = re.compile(r"0x[0-9a-f]+|\S*/\S+|\d+\.\d+(e[-+]\d+)?")  # addresses, paths and rounded numbers

Block = Callable[[], contextlib.AbstractContextManager[object]]


class Result(NamedTuple):
    outcome: str
    warnings: dict[str, int]  # how often each was given


def read_results(path: Path) -> dict[str, Result]:
    """Return each test's result. A later line for a test replaces an earlier one."""
    return {test: Result(*result) for test, *result in map(json.loads, path.read_text().splitlines())}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path)
    parser.addoption("--seconds", type=float, default=0)
    parser.addoption("--accelerate-as-in", type=Path, help="a baseline, whose tests are run in its order")


def pytest_configure(config: pytest.Config) -> None:
    options = config.option
    config.pluginmanager.register(_Run(options.results, options.seconds, options.accelerate_as_in))


def _impatient() -> Block:
    from tests.patching.support import impatient

    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        del sys.modules[name]  # a checkout may have a package of that name too
    return impatient


class _Run:
    def __init__(self, results: Path, seconds: float, baseline: Path | None) -> None:
        self._results = results
        self._seconds = seconds
        self._baseline = baseline
        self._block: Block = _impatient() if baseline else contextlib.nullcontext
        self._start = time.monotonic()
        self._outcome = ""
        self._warnings = collections.Counter[str]()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write(Path(report.nodeid).name, Result("not collected", {}))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        by_name = {_name(item): item for item in items if item.name not in _DOWNLOADING}
        names = list(read_results(self._baseline) if self._baseline else by_name)
        if self._seconds:  # so that the first few are a fair sample
            names.sort(key=lambda name: zlib.crc32(name.encode()))
        items[:] = [by_name[name] for name in names if name in by_name]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if self._seconds and time.monotonic() - self._start > self._seconds:
            pytest.exit("the time is up", returncode=0)
        self._write(_name(item), Result("crashed", {}))
        self._outcome = "passed"
        self._warnings = collections.Counter()
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        with self._block():  # one for each test, or the first few would spend the budget for plans
            done = yield
        self._write(_name(item), Result(self._outcome, self._warnings))
        return done

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and self._outcome != "failed":
            self._outcome = report.outcome

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        if warning_message.category is not ResourceWarning:  # which comes when the collector runs
            text = _VARYING.sub("...", str(warning_message.message).strip().partition("\n")[0])
            self._warnings[f"{warning_message.category.__name__}: {text[:160]}"] += 1

    def _write(self, name: str, result: Result) -> None:
        with self._results.open("a") as file:
            print(json.dumps([name, *result]), file=file)


def _name(item: pytest.Item) -> str:
    """Return a test's name. Unlike pytest's id, it does not depend on the working folder."""
    return f"{item.path.name}::{item.nodeid.partition('::')[2]}"

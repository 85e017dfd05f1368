"""`smallops doctor`: how smallops and torch are set up here, and whether anything is slow."""

import argparse
import json
import os
import re
import warnings
from typing import Any

import torch
from rich.console import Console

from smallops.cli import common
from smallops.compiler import code_cache
from smallops.dispatch import machine, thresholds
from smallops.tuning import checks

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def add_parser(commands: common.Commands) -> None:
    parser = commands.add_parser("doctor", help="describe this machine's set-up, and check it for slowness")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "smallops")  # the report says the same
        report = _report()
    if options.json:
        print(json.dumps(report, indent=2))
        return 0
    console = common.new_console()
    findings = report.pop("checks")
    for section, facts in report.items():
        console.print(section, style="bold")
        for name, value in facts.items():
            if value not in (None, ""):
                console.print(f"  {name.replace('_', ' '):18}{_as_text(value)}", markup=False)
    console.print("checks", style="bold")
    for finding in findings:
        console.print(f"  {finding['message']}", style=None if finding["ok"] else "red", markup=False)
    return 0


def _as_text(value: object) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _report() -> dict[str, Any]:
    mode = common.start(Console(stderr=True))
    findings = [checks.check_blas(), checks.check_threads()]
    return {
        "mode": {"name": mode.name, "reason": mode.reason or "torch's layout was found and verified"},
        "versions": machine.versions(),
        "torch": _torch_build(),
        "threads": {
            "torch": torch.get_num_threads(),
            "torch_inter_op": torch.get_num_interop_threads(),
            "usable_cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
            **{name: os.environ.get(name) for name in _THREAD_VARIABLES},
        },
        "cache": _cache(),
        "thresholds": _thresholds(),
        "checks": [finding._asdict() for finding in findings],
    }


def _torch_build() -> dict[str, object]:
    def setting(pattern: str) -> str | None:
        match = re.search(pattern, torch.__config__.show())
        return match[1] if match else None

    onednn = setting(r"(?:MKL-DNN|oneDNN) v?([\d.]+)") or "yes" if torch.backends.mkldnn.is_available() else "none"
    return {
        **machine.hardware(),
        "blas": setting(r"BLAS_INFO=(\w+)") or "none",
        "onednn": onednn,
        "openmp": torch.backends.openmp.is_available(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }


def _cache() -> dict[str, object]:
    files = code_cache.cached_files()
    return {
        "folder": str(code_cache.cache_directory()),
        "writable": code_cache.is_writable(),
        "files": len(files),
        "bytes": sum(file.stat().st_size for file in files),
    }


def _thresholds() -> dict[str, Any]:
    found = thresholds.read_user_file()
    facts = {
        "in_use": "the file" if found.contents else "the defaults",
        "file": str(found.path),
        "problem": found.problem,
    }
    if found.contents:
        facts["entries"] = str(len(found.contents.entries))
        facts["measured_with"] = ", ".join(f"{name} {value}" for name, value in found.contents.machine.items())
    return facts

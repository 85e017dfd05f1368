"""Runs torch's own conformance inputs through smallops, and prints a report as JSON.

It needs a process of its own, since importing them freezes the flags of `torch.backends`.
"""

import collections
import json
import sys
import traceback

import torch
from torch.testing._internal.common_methods_invocations import op_db

import smallops
from smallops.ops.functions import FUNCTIONS
from tests.support import check

RENAMED = {"__getitem__": "getitem", "__rsub__": "rsub", "fill": "fill_"}
SWAPPED = {"where", "functional.embedding"}  # their OpInfos exchange the first two arguments


def names_of(info):
    """Return the ops that an OpInfo describes: under its name, its aliases and in place."""
    names = [RENAMED.get(info.name, info.name), *(alias.name for alias in info.aliases or ())]
    names = [name.removeprefix("nn.") for name in names]
    return [name for each in names for name in (each, f"{each}_") if name in FUNCTIONS]


def inputs_of(info):
    """Yield each input with its kind."""
    for dtype in (torch.float32, torch.int64):
        if dtype in info.supported_dtypes("cpu"):
            yield from (("sample", each) for each in info.sample_inputs("cpu", dtype))
            if info.reference_inputs_func:
                yield from (("reference", each) for each in info.reference_inputs("cpu", dtype))
    if info.error_inputs_func:
        yield from (("error", each.sample_input) for each in info.error_inputs("cpu"))


def main(wanted):
    report = {"failures": [], "samples": collections.Counter(), "fast": collections.Counter(), "checked": 0}
    for info in op_db:
        for name in (name for name in names_of(info) if not wanted or name in wanted):
            for kind, each in inputs_of(info):
                args = (each.input, *each.args)
                if name in SWAPPED:
                    args = (*args[1::-1], *args[2:])
                if kind == "sample" and not FUNCTIONS[name]._op.functional:
                    report["samples"][name] += 1
                    report["fast"][name] += smallops.explain(FUNCTIONS[name], *args, **each.kwargs).route != "torch"
                if kind == "reference" and smallops.explain(FUNCTIONS[name], *args, **each.kwargs).route == "torch":
                    continue  # the large ones would take long, only to compare torch with itself
                report["checked"] += 1
                try:
                    check(FUNCTIONS[name], *args, **each.kwargs, route=None)
                except Exception:
                    report["failures"].append(f"{name} {kind} {each.summary()}\n{traceback.format_exc(limit=-1)}")
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1:])

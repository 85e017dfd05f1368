"""Runs torch's own conformance inputs through smallops, and prints a report as JSON.

It needs a process of its own, since importing them freezes the flags of `torch.backends`.
"""

import collections
import functools
import json
import sys
import traceback

import torch
from torch.testing._internal.common_methods_invocations import op_db

import smallops
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.patching import methods
from tests.support import EITHER, UNSEEN, check, check_accelerated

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


def variants_of(info):
    """Yield an OpInfo's method and operator forms. A method must be called by its name, as a program would."""
    for method in (info.method_variant, info.inplace_variant):
        if (name := getattr(method, "__name__", "")) in methods.METHODS:
            yield functools.partial(call_method, name)
    yield from (each for each in (info.operator_variant, info.inplace_operator_variant) if each)


@functools.cache
def method_call(name, count, keywords):
    listed = [*(f"args[{index}]" for index in range(1, count)), *(f"{key}=kwargs[{key!r}]" for key in keywords)]
    return eval(f"lambda args, kwargs: args[0].{name}({', '.join(listed)})")


def call_method(name, /, *args, **kwargs):
    return method_call(name, len(args), tuple(kwargs))(args, kwargs)


def check_variants(info, report):
    for variant in variants_of(info) if names_of(info) else ():
        for kind, each in ((kind, each) for kind, each in inputs_of(info) if kind != "reference"):
            try:
                with smallops.profile() as profile:
                    check_accelerated(variant, each.input, *each.args, **each.kwargs, route=EITHER + UNSEEN)
                report["variants"]["fast" if profile.routes["numba"] else "torch"] += 1
            except Exception:
                report["failures"].append(f"{variant} {kind} {each.summary()}\n{traceback.format_exc(limit=-1)}")


def main(wanted):
    report = {"failures": [], "checked": 0} | {name: collections.Counter() for name in ("samples", "fast", "variants")}
    for info in op_db:
        for name in (name for name in names_of(info) if not wanted or name in wanted):
            for kind, each in inputs_of(info):
                args = (each.input, *each.args)
                if name in SWAPPED:
                    args = (*args[1::-1], *args[2:])
                if kind == "sample" and not OPS[name].functional:
                    report["samples"][name] += 1
                    report["fast"][name] += smallops.explain(FUNCTIONS[name], *args, **each.kwargs).route != "torch"
                if kind == "reference" and smallops.explain(FUNCTIONS[name], *args, **each.kwargs).route == "torch":
                    continue  # the large ones would take long, only to compare torch with itself
                report["checked"] += 1
                try:
                    check(FUNCTIONS[name], *args, **each.kwargs, route=None)
                except Exception:
                    report["failures"].append(f"{name} {kind} {each.summary()}\n{traceback.format_exc(limit=-1)}")
        if not wanted or info.name in wanted:
            check_variants(info, report)
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1:])

"""Sabotages the probe in each way in turn, each in a forked child, and prints those that do not end well."""

import os
import traceback
import warnings

import torch

import smallops
from smallops.compiler.structs import WORD, Struct
from smallops.native import startup
from smallops.native.abi import cpython, libtorch, probe, verify

STRUCTS = [each for module in (cpython, libtorch) for each in vars(module).values() if each in Struct.__subclasses__()]


def misplace(struct, name):
    """Have the probe believe that a field is a word further on."""
    place = struct.place
    struct.place = lambda **offsets: place(**{key: at + WORD * (key == name) for key, at in offsets.items()})


def lose_field(struct, name):
    place = struct.place
    struct.place = lambda **offsets: probe.first(name, (), bool) if name in offsets else place(**offsets)


def lose_symbol(function):
    libtorch.SYMBOLS[function] = (libtorch.SYMBOLS[function][0], "gone")


def lose_c_api(function):
    object.__setattr__(function, "name", "gone")


def sabotages():
    for struct in dict.fromkeys(STRUCTS):
        for name in struct.fields:
            yield f"losing {struct.__name__}.{name}", lose_field, struct, name
            yield f"misplacing {struct.__name__}.{name}", misplace, struct, name
    for function in libtorch.SYMBOLS:
        yield f"losing {function.name}", lose_symbol, function
    spared = (cpython.incref, *cpython.NUMPY_API)  # portable mode needs the first, and the rest are not found by name
    for function in vars(cpython).values():
        if isinstance(function, verify.External) and function not in spared:
            yield f"losing {function.name}", lose_c_api, function


def check():
    x = torch.arange(3.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert smallops.mul(x, 2).tolist() == smallops.fuse(lambda x: x + x)(x).tolist() == [0, 2, 4]
            assert smallops.rl.td_targets(x, x, x == 1, gamma=0.5).tolist() == [0, 1, 3]
            with smallops.accelerate():
                assert (x * 2).tolist() == [0, 2, 4]
    assert startup.mode().name == "portable"
    assert ["portable mode" in str(each.message) for each in caught] == [True]


def main():
    torch.set_num_threads(1)
    for description, sabotage, *args in (cases := list(sabotages())):
        if os.fork() == 0:
            try:
                sabotage(*args)
                check()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if status := os.wait()[1]:
            print(description, "ended with", os.waitstatus_to_exitcode(status), flush=True)
    print(len(cases))

"""Times several runners against each other. They take turns, so that the machine's drift hits them alike."""

import statistics
import timeit
from collections.abc import Callable, Mapping

from smallops.dispatch.op import Sample

Runner = Callable[[int], float]  # does the work so many times, and returns the seconds that it took


def statement(code: str, **names: object) -> Runner:
    """Return a runner for a line of Python. Its names are locals, so looking them up costs little."""
    setup = "; ".join(f"{name} = _names[{name!r}]" for name in names) or "pass"
    return timeit.Timer(code, setup, globals={"_names": names}).timeit


def call(function: Callable[..., object], sample: Sample, before: str = "pass", **names: object) -> Runner:
    """Return a runner that calls a function as a program would: without unpacking arguments."""
    positional = {f"argument{index}": value for index, value in enumerate(sample.args)}
    arguments = ", ".join([*positional, *(f"{name}={name}" for name in sample.kwargs)])
    return statement(f"{before}; function({arguments})", function=function, **positional, **sample.kwargs, **names)


def race_calls(
    functions: Mapping[str, Callable[..., object]], sample: Sample, in_place: bool, rounds: int, turn: float
) -> dict[str, float]:
    """Race functions on one sample.

    Repeated in place, an op would drive its values to zero or NaN, whose speed is not typical. So
    they are restored before each call, and the time of that alone is taken off.
    """
    if not in_place:
        return race({name: call(function, sample) for name, function in functions.items()}, rounds, turn)
    values = sample.args[0].numpy()
    restore = "values[...] = original"
    names = {"values": values, "original": values.copy()}
    runners = {name: call(function, sample, restore, **names) for name, function in functions.items()}
    seconds = race({**runners, "": statement(restore, **names)}, rounds, turn)
    values[...] = names["original"]
    return {name: max(seconds[name] - seconds[""], seconds[name] / 10) for name in functions}


def race(runners: Mapping[str, Runner], rounds: int = 15, turn: float = 0.01) -> dict[str, float]:
    """Return each runner's median seconds a repetition, over rounds of about `turn` seconds each."""
    counts = {name: _repetitions(runner, turn) for name, runner in runners.items()}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for count in range(rounds):
        for name in list(runners)[:: -1 if count % 2 else 1]:  # a runner inherits the caches of the one before it
            times[name].append(runners[name](counts[name]) / counts[name])
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _repetitions(runner: Runner, turn: float) -> int:
    runner(4)  # warm up: an optimizer makes its state, and smallops plans, records and compiles
    count = 1
    while (seconds := runner(count)) < turn / 8:
        count *= 4
    return max(1, round(count * turn / seconds))

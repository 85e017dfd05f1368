"""Works out from a program's samples and its source which changes would gain most."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from smallops.profiling import blocks
from smallops.profiling.blocks import Shape
from smallops.profiling.samples import (
    BACKWARD,
    COMPILING,
    OWN_CODE,
    TOP_LEVEL,
    WAITING,
    Activity,
    Costs,
    Kind,
    Line,
    seconds_of,
)

MIN_GAIN = 0.03  # of the run's time
_MIN_SECONDS = 0.1  # less is within the noise of the samples
_LEFT_BY_A_REWRITE = 0.2  # the share of a cost that remains once it has been dealt with
_NEARLY_ALL = 0.85
_MIN_OWN_CODE = 0.1  # of the run's time; less may be only the freeing of tensors

_FOR_A_CAUSE = {
    "WATCHED": "A torch mode, such as autocast or a default device, sends each call to torch. Keep it out of here.",
    "DEBUGGED": "A debugger or a coverage tool sends each call to torch. Run without it.",
    "UNUSUAL_DTYPE": "Its dtype has no kernels. Use float32, float64, int64, int32, uint8 or bool.",
    "UNUSUAL_TENSOR": "Its tensors are not plain ones on the CPU, where tiny work is quickest.",
}
_FROM_A_LIST = "torch reads a list number by number. Give it `np.array(...)` of the list, or keep the data in arrays."
_MAKING_TENSORS = ("torch.tensor", "torch.as_tensor", "Tensor", "FloatTensor")


class Advice(NamedTuple):
    """One change to a program.

    Attributes:
        line: Where to make it, or None if it is not to the source.
        costs: The activities that it bears on.
        gain: About how many seconds it would save.
        depth: How many of the program's own calls lead to its line.
    """

    edit: str
    line: Line | None
    costs: Costs
    gain: float
    depth: int = 0


def best_changes(costs: Costs, count: int) -> list[Advice]:
    """Return the changes that would gain most. No two count the same time."""
    total = seconds_of(costs)
    options = [*_for_blocks(costs), *_slow_calls(costs), *_other_work(costs, total)]
    options = sorted(
        (each for each in options if each.gain > max(MIN_GAIN * total, _MIN_SECONDS)), key=lambda each: -each.gain
    )
    chosen: list[Advice] = []
    while options and len(chosen) < count:
        # A function may gain what its caller would, and is the smaller edit.
        close = (each for each in options if _overlap(each, options[0]) and each.gain >= _NEARLY_ALL * options[0].gain)
        chosen.append(max(close, key=lambda each: each.depth))
        options = [each for each in options if not _overlap(each, chosen[-1])]
    return chosen


def _overlap(first: Advice, second: Advice) -> bool:
    return not first.costs.keys().isdisjoint(second.costs)


def _grouped(costs: Costs, key: Callable[[Activity], object]) -> Iterable[Costs]:
    """Group the activities for which a key is not None."""
    groups = collections.defaultdict[object, Costs](dict)
    for activity, cost in costs.items():
        groups[key(activity)][activity] = cost
    return [group for name, group in groups.items() if name is not None]


def _costliest_line(costs: Costs) -> Line:
    return next(iter(max(_grouped(costs, lambda each: each.lines[-1]), key=seconds_of))).lines[-1]


def _for_blocks(costs: Costs) -> Iterator[Advice]:
    for block in blocks.of_program({each: cost for each, cost in costs.items() if each.kind is not Kind.RECORDING}):
        lines = (
            f"lines {block.line.number} to {block.last_line}" if block.last_line > block.line.number else "this line"
        )
        edit = {
            Shape.FUNCTION: f"Put `@smallops.fuse` on `{block.line.function}`.",
            Shape.STATEMENTS: f"Move {lines} into a function, and put `@smallops.fuse` on that.",
            Shape.LOOP: "This loop makes tiny ops with grad for each item. Stack the items, and make each op once.",
        }[block.shape]
        if block.shape is not Shape.LOOP and _recording_within(block, costs) > seconds_of(block.costs) / 4:
            edit += " Its sizes seem to change, so pad them to one size."
        overhead = sum(each.overhead for each in block.costs.values())
        yield Advice(edit, block.line, block.costs, (1 - _LEFT_BY_A_REWRITE) * overhead, block.depth)


def _recording_within(block: blocks.Block, costs: Costs) -> float:
    def is_within(line: Line) -> bool:
        return line.file == block.line.file and block.line.number <= line.number <= block.last_line

    recording = (each for each in costs if each.kind is Kind.RECORDING and each.name != COMPILING)
    return sum(costs[each].seconds for each in recording if any(map(is_within, each.lines)))


def _other_work(costs: Costs, total: float) -> Iterator[Advice]:
    if compiling := {each: cost for each, cost in costs.items() if each.name == COMPILING}:
        edit = "Run it again, now that its kernels are compiled. For an image or for CI, use `smallops warmup`."
        yield Advice(edit, None, compiling, seconds_of(compiling))

    # Where one line has a library do the whole training, as `model.learn()` does, there is nothing to edit.
    by_line = _grouped(costs, lambda each: each.lines[-1] if each.lines else None)
    in_frameworks = {each for group in by_line if _is_a_framework(group) for each in group}

    def place(activity: Activity) -> object:
        if activity.kind is not Kind.OTHER or activity.name == WAITING or activity in in_frameworks:
            return None
        return (activity.name, activity.lines[-1].file, activity.lines[-1].function) if activity.lines else None

    for group in _grouped(costs, place):
        line = _costliest_line(group)
        name = next(iter(group)).name
        code = "This" if line.function == TOP_LEVEL else f"`{line.function}`"
        subject = f"{code} is plain Python" if name == OWN_CODE else f"This is spent in {name}"
        edit = f"{subject}, which smallops cannot speed up. Do less of it, or write that work as a `smallops.kernel`."
        if name != OWN_CODE or seconds_of(group) > _MIN_OWN_CODE * total:
            yield Advice(edit, line, group, (1 - _LEFT_BY_A_REWRITE) * seconds_of(group))


def _is_a_framework(costs: Costs) -> bool:
    """Return whether the activities under one line take in a library's own Python, modules and backward passes."""
    has_a_library = any(each.kind is Kind.OTHER and each.name not in (OWN_CODE, WAITING) for each in costs)
    return has_a_library and any(each.is_in_a_module for each in costs) and any(each.name == BACKWARD for each in costs)


def _slow_calls(costs: Costs) -> Iterator[Advice]:
    def edit_for(activity: Activity) -> str | None:
        is_from_a_list = activity.name in _MAKING_TENSORS and activity.cause in ("UNKNOWN_TYPE", "TOO_MANY_ARGUMENTS")
        return (_FROM_A_LIST if is_from_a_list else _FOR_A_CAUSE.get(activity.cause)) if activity.lines else None

    for group in _grouped(costs, edit_for):
        edit = edit_for(next(iter(group))) or ""
        avoidable = sum(cost.seconds if edit == _FROM_A_LIST else cost.overhead for cost in group.values())
        yield Advice(edit, _costliest_line(group), group, (1 - _LEFT_BY_A_REWRITE) * avoidable)

"""Plans that serve one of torch's own functions at many sizes, such as the varying lengths of episodes.

torch is asked about every size, so no rule for the results' layouts is written here.
"""

import collections
from typing import Any, NamedTuple

import numpy as np
import torch

from smallops.dispatch import allowance
from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Op
from smallops.dispatch.packing import Plan
from smallops.dispatch.patterns import Pattern, SignaturePattern
from smallops.dispatch.signature import decode
from smallops.dispatch.sizes import Domain
from smallops.dispatch.trees import leaves
from smallops.dispatch.values import UnsupportedError

# The ops whose rules take only the results' layouts from the abstract evaluation. A test compares each with torch.
_NAMES = """sum mean amax amin max min argmax argmin all any logsumexp softmax log_softmax cumsum cat stack
gather index_select mm matmul addmm functional.linear functional.softmax functional.log_softmax functional.mse_loss
add sub mul div eq ne lt le gt ge where maximum minimum exp log tanh neg abs clamp clone"""
NAMES = frozenset(_NAMES.split())

_SIZES_SEEN = 12  # calls of one pattern that get plans of their own, before one is made for all sizes
_MAX_SIZES = 255
_MAX_ELEMENTS = 1 << 15
_MAX_PATTERNS = 32  # for each function
_PRICE_OF_A_SIZE = 50_000  # nanoseconds


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


class Patterns:
    """The patterns that one function's calls have followed, each with its plan if one could be made."""

    def __init__(self) -> None:
        self._latest = collections.deque[list[int]](maxlen=4 * _SIZES_SEEN)
        self._tried: list[tuple[SignaturePattern, Plan | None]] = []

    def plan_for(self, signature: list[int]) -> Plan | None:
        threads = 0, torch.get_num_threads()
        plans = (
            plan for pattern, plan in self._tried if plan and plan.layout.threads in threads and pattern.fits(signature)
        )
        return next((each for each in plans if _serves(each, signature)), None)

    def due(self, signature: list[int]) -> SignaturePattern | None:
        """Note a call that has no plan. Return its pattern, if enough calls have followed it to deserve a plan."""
        is_new = len(self._tried) < _MAX_PATTERNS and not any(each.fits(signature) for each, _ in self._tried)
        has_enough = is_new and len(self._latest) >= _SIZES_SEEN
        pattern = SignaturePattern.find(signature, reversed(self._latest)) if has_enough else None
        is_due = pattern and sum(map(pattern.fits, self._latest)) >= _SIZES_SEEN
        self._latest.append(signature)
        return pattern if is_due else None

    def add(self, pattern: SignaturePattern, plan: Plan | None) -> None:
        self._tried.append((pattern, plan))


def builder_for(op: Op, pattern: Pattern, domain: Domain) -> PlanBuilder | None:
    """Return a builder for the signatures of a pattern. The domain is left with the sizes that torch accepts."""
    results: dict[int, list[_Layout]] = {}
    call = decode(op, pattern.within(domain), 0)
    if call.written is not None:
        return None
    for size in sorted(domain.values, key=lambda each: abs(each - domain.recorded_size))[:_MAX_SIZES]:
        allowance.spend(_PRICE_OF_A_SIZE)
        if (found := _results(op, pattern.at(size))) is not None:
            results[size] = found
    if (example := results.get(domain.recorded_size)) is None:
        return None

    def kinds(layouts: list[_Layout]) -> list[object]:
        return [(each.dtype, len(each.shape)) for each in layouts]

    domain.decide(np.array([size in results and kinds(results[size]) == kinds(example) for size in domain.values]))
    rows = [results[size] if serves else example for size, serves in zip(domain.values, domain.serves, strict=True)]

    def tabulated(sizes: list[tuple[int, ...]]) -> tuple[Any, ...]:
        return tuple(map(domain.tabulated, np.array(sizes).T))

    layouts = [
        _Layout(each[0].dtype, tabulated([one.shape for one in each]), tabulated([one.strides for one in each]))
        for each in zip(*rows, strict=True)
    ]
    return PlanBuilder(call, layouts)


def _results(op: Op, signature: list[int]) -> list[_Layout] | None:
    call = decode(op, signature, 0)
    if sum(each.numel for each in call.tensors) > _MAX_ELEMENTS:
        return None
    try:
        results: list[Any] = leaves(AbstractEvaluation(op.reference, call.args, call.kwargs, fill=0).result)
    except UnsupportedError:
        return None
    return [_Layout(each.dtype, tuple(each.shape), each.stride()) for each in results]


def _serves(plan: Plan, signature: list[int]) -> bool:
    assert plan.domain
    return bool(plan.domain.serves[signature[plan.layout.size_index] - plan.domain.values[0]])

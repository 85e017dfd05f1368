"""The recompile budget: which calls are worth recording. It goes by counts, so that routes do not depend on the clock.

A recording takes as long as some hundreds of calls as written. The entry has a call recorded if there is credit,
and if its signature has come often enough. That is at once, unless many others are waiting too.
A recording that nobody asked for needs the process's `allowance` as well.
"""

import collections
from typing import NamedTuple

from smallops.capture.node_builder import MAX_NODES, MAX_NODES_AT_ONCE
from smallops.dispatch import allowance
from smallops.dispatch.allowance import Work
from smallops.dispatch.function import UNLIMITED
from smallops.native.abi import raw
from smallops.native.abi.function import CALL_COUNTERS, SIZES_TO_GENERALIZE, BudgetRecord

MAX_RECORDINGS, MAX_ALIKE = 256, 16  # that are kept: in all, and of one signature
CALLS_BEFORE_A_LONG_RUN = 64

# A call as written earns 1 and a replay `entry.REPLAY_CREDIT`. A run that will most likely lead to replays is cheaper.
PRICE = 1000
_CHEAP = 250
_START = 3 * PRICE // 2
_START_IF_STRICT = 16 * PRICE
_FULL = 32 * PRICE
_MAX_PROMISES = 4  # the runs of one signature that may be cheap: unconfirmed ones, and those that set something up
_PATIENCE = 200  # about what a recording costs, in calls as written
_TRIES_TO_GENERALIZE = 4
_MISSES_TO_GENERALIZE = 24
_MOST_COINCIDING = 8
_MAX_WAITS = 2
_FIRST_PATIENCE = 3
_SIZES_TO_WARN = 10
_GRACE = 8
_LEAST_CAPTURE = Work(ops=50, instructions=1000, guards=1000).price_of_capture  # a smaller one is never cut short


class Run(NamedTuple):
    """What a recording run came to.

    Attributes:
        is_promising: Whether there is a reason for it that will not come again, such as a new path.
        sets_up: Whether it made what the next call will find, such as an optimizer's state.
    """

    signature: tuple[int, ...]
    confirms: bool
    is_promising: bool
    sets_up: bool


class Budget:
    def __init__(self, is_strict: bool, is_asked: bool) -> None:
        self._memory = raw.new_block(BudgetRecord.nbytes)
        self.account = BudgetRecord(raw.address_of(self._memory))
        self._is_strict = is_strict
        self._is_asked = is_asked
        self.restart()

    def restart(self) -> None:
        account, strict = self.account, self._is_strict
        raw.fill_bytes(self._memory, 0, BudgetRecord.nbytes)
        account.credit = _START_IF_STRICT if strict else _START
        account.max_patience = 0 if strict else _PATIENCE
        account.alarm = _SIZES_TO_WARN
        account.min_allowance = -UNLIMITED if self._is_asked else 0
        account.min_patience = 0 if self._is_asked else _FIRST_PATIENCE  # which shows whether sizes change
        account.misses_for_any = UNLIMITED if self._is_asked else _MISSES_TO_GENERALIZE
        self._pause = 0 if self._is_asked else _MISSES_TO_GENERALIZE  # between runs for whichever signature comes
        self._most_at_once = 4 * _LEAST_CAPTURE  # a longer function first has to show whether its sizes change
        self._failures_left = _TRIES_TO_GENERALIZE
        self.max_nodes = MAX_NODES if strict else MAX_NODES_AT_ONCE
        self.payments = 0
        self._grace = 0 if strict else _GRACE
        self._refunds: dict[tuple[int, ...], list[int]] = {}  # by signature, one for each run that is not confirmed
        self._settled: set[tuple[int, ...]] = set()
        self._generalized: set[tuple[int, ...]] = set()
        self._coincidences: set[int] = set()
        self._set_ups = collections.Counter[tuple[int, ...]]()
        self._waits = collections.Counter[tuple[int, ...]]()

    @property
    def max_price(self) -> int | None:
        """That of a capture. The rest of the allowance is for the second one and for lowering."""
        return None if self._is_asked else min(max(allowance.balance() // 2, _LEAST_CAPTURE), self._most_at_once)

    @property
    def is_spent(self) -> bool:
        return self.account.credit < 0

    @property
    def is_saving_up(self) -> bool:
        """Whether a recording was cut short for want of allowance, and has yet to be tried again."""
        return self.account.min_allowance > 0

    @property
    def may_generalize(self) -> bool:
        return self._failures_left > 0

    @property
    def has_met_several_sizes(self) -> bool:
        return len(self._settled) + self.account.unsettled >= SIZES_TO_GENERALIZE

    def try_to_generalize(self, signature: tuple[int, ...]) -> bool:
        """Return whether a run is to follow its arguments' size. One that comes again is better served by itself."""
        is_new = signature not in self._generalized
        self._generalized.add(signature)
        return is_new

    def waits_for_another_size(self, signature: tuple[int, ...], bucket: int) -> bool:
        """Return whether a call that is due is to run as written, in the hope of one plan for all sizes."""
        if len(self._waits) > 8 * MAX_RECORDINGS:
            self._waits.clear()
        self._waits[signature] += 1
        if self._is_asked or not self.has_met_several_sizes or self._waits[signature] > _MAX_WAITS:
            return False
        self.account.call_counts[bucket % CALL_COUNTERS] = 1
        self.account.misses_for_any = self.account.misses + self._pause
        allowance.spend(allowance.PRICE_OF_A_LOOK)
        return True

    def note_failure_to_generalize(self, is_final: bool = False) -> None:
        self._failures_left = 0 if is_final else self._failures_left - 1

    def note_coincidence(self, size: int) -> None:
        """A run could not tell its size from another. A cache that grows meets most such early, so those are free."""
        if size > _MOST_COINCIDING or size in self._coincidences:
            self.note_failure_to_generalize()
        else:
            self._coincidences.add(size)
            self._set_ups.clear()

    @property
    def has_met_many_sizes(self) -> bool:
        return self.account.unsettled >= _SIZES_TO_WARN and not self._is_strict

    def postpone(self, work: Work) -> None:
        """A function has turned out to be long. Have it run as written until that has cost as much as recording."""
        self.max_nodes, self.account.credit = MAX_NODES, min(self.account.credit, -CALLS_BEFORE_A_LONG_RUN)
        if not self._is_asked:
            self.account.min_allowance = 4 * work.price_of_capture
            self.account.min_patience = self.account.max_patience
            self._most_at_once = UNLIMITED
            self.account.misses += _PATIENCE  # so that only a signature with most of the calls is due soon
            self.account.misses_for_any = self.account.misses + 4 * self._pause
        self.silence()

    def take_grace(self) -> bool:
        """For a few calls after the credit has run out, a run that has been paid for may still be confirmed."""
        self._grace -= 1
        return self._grace >= 0 and self.account.credit > -2 * PRICE

    def silence(self) -> None:
        """Have the entry stop asking about the calls that it would not record."""
        if not self._is_strict:
            self.account.alarm = UNLIMITED

    def charge_the_process(self, work: Work, was_recorded: bool, is_lowered: bool) -> None:
        if not self._is_asked:
            allowance.spend(was_recorded * work.price_of_capture + is_lowered * work.price_of_lowering)
            self.account.min_allowance = 0
            self._pause = max(self._pause, _MISSES_TO_GENERALIZE * (work.price_of_capture // _LEAST_CAPTURE))
            if is_lowered:  # the first signature has come often by now, but any other has yet to
                self.account.min_patience = self.account.max_patience = min(work.calls_to_pay, _PATIENCE)

    def pay(self, run: Run) -> None:
        account = self.account
        signature = run.signature
        self.payments += 1
        account.misses_for_any = account.misses + self._pause if self.may_generalize else UNLIMITED
        if len(self._refunds) > 8 * MAX_RECORDINGS:
            self._refunds.clear()
            self._set_ups.clear()
            self._settled.clear()
            self._generalized.clear()
        refunds = self._refunds.setdefault(signature, [])
        if run.confirms:
            price = -refunds.pop() if refunds else 0
            account.unsettled -= signature not in self._settled
            self._settled.add(signature)
        elif run.sets_up:
            self._set_ups[signature] += 1
            price = 0 if self._set_ups[signature] <= _MAX_PROMISES else PRICE
        else:
            price = _CHEAP if not refunds and signature not in self._settled else PRICE
            price = _CHEAP if run.is_promising and len(refunds) < _MAX_PROMISES else price
            refunds[:] = *refunds[-MAX_ALIKE:], price - _CHEAP
        account.credit = min(account.credit, _FULL) - price
        if self.is_spent:
            account.alarm = -UNLIMITED

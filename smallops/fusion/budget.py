"""Decides which calls of a fused function are worth recording. It goes by counts, so routes never depend on a clock.

A recording takes as long as some hundreds of calls. Calls earn *credit*, and recordings spend it. The entry has a call
recorded if there is credit and its signature has come often enough: at once, unless many others are waiting too.
An unasked recording needs the process's `allowance` as well.
"""

import collections
from typing import NamedTuple

from smallops.capture.node_builder import MAX_NODES, MAX_NODES_AT_ONCE
from smallops.dispatch import allowance
from smallops.dispatch.allowance import Work
from smallops.dispatch.function import UNLIMITED
from smallops.native.abi import raw
from smallops.native.abi.function import CALL_COUNTERS, SIZES_TO_GENERALIZE, BudgetRecord

MAX_RECORDINGS = 256  # kept for one function
MAX_ALIKE = 16  # kept for one signature
CALLS_BEFORE_A_LONG_RUN = 64

# In credit. A call as written earns 1, and a replay `entry.REPLAY_CREDIT`.
PRICE = 1000
_CHEAP_PRICE = 250  # of a run that will most likely lead to replays
_START = 3 * PRICE // 2
_START_IF_STRICT = 16 * PRICE
_MAX_CREDIT = 32 * PRICE
_MAX_SURCHARGE = 256 * PRICE

_MAX_CHEAP_RUNS = 4  # of one signature: unconfirmed ones, and those that set something up
_PATIENCE = 200  # about what a recording costs, in calls as written
_FIRST_PATIENCE = 3  # enough calls to show whether sizes change
_GRACE = 8  # calls after the credit has run out, in which a candidate may still be confirmed
_SIZES_TO_WARN = 10
_SMALL_CAPTURE = Work(ops=50, instructions=1000, guards=1000).price_of_capture  # a cheaper one is never cut short

# To *generalize* is to record one plan for many sizes.
_TRIES_TO_GENERALIZE = 4
_MISSES_TO_GENERALIZE = 24
_MAX_FREE_COINCIDENCE = 8  # the greatest size that may equal another without using up a try
_MAX_WAITS = 2  # of one signature, for a call of another size


class Run(NamedTuple):
    """What decides the price of one recorded call.

    Attributes:
        confirms: Whether it repeated a candidate, so that later calls are replayed.
        is_promising: Whether it was recorded for a reason that will not come again, such as a new path.
        sets_up: Whether it made something that the next call will find, such as an optimizer's state.
    """

    signature: tuple[int, ...]
    confirms: bool
    is_promising: bool
    sets_up: bool


class Budget:
    """One function's credit and counts. The entry reads and updates those in `account`."""

    def __init__(self, is_strict: bool, is_asked: bool) -> None:
        self._memory = raw.new_block(BudgetRecord.nbytes)
        self.account = BudgetRecord(raw.address_of(self._memory))
        self._is_strict = is_strict
        self._is_asked = is_asked
        self.restart()

    def restart(self) -> None:
        account = self.account
        strict = self._is_strict
        raw.fill_bytes(self._memory, 0, BudgetRecord.nbytes)
        account.credit = _START_IF_STRICT if strict else _START
        account.max_patience = 0 if strict else _PATIENCE
        account.alarm = _SIZES_TO_WARN
        account.min_allowance = -UNLIMITED if self._is_asked else 0
        account.min_patience = 0 if self._is_asked else _FIRST_PATIENCE
        account.misses_for_any = UNLIMITED if self._is_asked else _MISSES_TO_GENERALIZE
        self._pause = 0 if self._is_asked else _MISSES_TO_GENERALIZE  # misses between two tries to generalize
        self._has_waited = False
        self._failures_left = _TRIES_TO_GENERALIZE
        self.max_nodes = MAX_NODES if strict else MAX_NODES_AT_ONCE
        self.payments = 0
        self._surcharge = PRICE
        self._grace = 0 if strict else _GRACE
        self._refunds: dict[tuple[int, ...], list[int]] = {}  # by signature: what confirming each candidate gives back
        self._confirmed: set[tuple[int, ...]] = set()
        self._generalized: set[tuple[int, ...]] = set()
        self._coincidences: set[int] = set()
        self._set_ups = collections.Counter[tuple[int, ...]]()
        self._waits = collections.Counter[tuple[int, ...]]()

    def why_too_costly(self, work: Work) -> str:
        """Return why an unasked capture is to stop after some work, or nothing if it may go on."""
        if work.is_mostly_python and not self._has_waited:
            return "it is mostly Python, which takes long to record"
        max_price = max(allowance.balance() // 2, _SMALL_CAPTURE)  # the rest is for a second capture and for lowering
        if not self._has_waited:  # a long function first has to show whether its sizes change
            max_price = min(max_price, 4 * _SMALL_CAPTURE)
        return "it is too long to record as yet" if work.price_of_capture > max_price else ""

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
        return len(self._confirmed) + self.account.unconfirmed >= SIZES_TO_GENERALIZE

    def try_to_generalize(self, signature: tuple[int, ...]) -> bool:
        """Return whether to record a signature for many sizes. If it comes again, it gets a plan of its own."""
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
        """Note that a changing size happened to equal another. Small ones often do, so each is forgiven once."""
        if size > _MAX_FREE_COINCIDENCE or size in self._coincidences:
            self.note_failure_to_generalize()
        else:
            self._coincidences.add(size)
            self._set_ups.clear()

    @property
    def has_met_many_sizes(self) -> bool:
        return self.account.unconfirmed >= _SIZES_TO_WARN and not self._is_strict

    def postpone(self, work: Work) -> None:
        """Have a function that has proved long run as written, until that has cost as much as recording it."""
        self.max_nodes = MAX_NODES
        if self._is_asked:
            self.account.credit = min(self.account.credit, -CALLS_BEFORE_A_LONG_RUN)
        else:
            self.account.min_allowance = max(4 * work.price_of_capture, work.is_mostly_python * allowance.SURPLUS)
            self.account.min_patience = self.account.max_patience
            self._has_waited = True
            self.account.misses += _PATIENCE  # so that only a signature with most of the calls is due soon
            self.account.misses_for_any = self.account.misses + 4 * self._pause
        self.silence()

    def note_too_many_paths(self) -> None:
        """Charge ever more for a path that displaces another. The replays of the rest would keep paying for that."""
        self.account.credit = min(self.account.credit, _MAX_CREDIT) - self._surcharge
        self._surcharge = min(4 * self._surcharge, _MAX_SURCHARGE)

    def take_grace(self) -> bool:
        """Count a call without credit. Return whether it may still confirm a candidate."""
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
            self._pause = max(self._pause, _MISSES_TO_GENERALIZE * (work.price_of_capture // _SMALL_CAPTURE))
            if is_lowered:  # the first signature has come often by now, but any other has yet to
                self.account.min_patience = self.account.max_patience = min(work.calls_to_pay, _PATIENCE)

    def pay(self, run: Run) -> None:
        """Take the price of a recorded call from the credit."""
        account = self.account
        signature = run.signature
        self.payments += 1
        account.misses_for_any = account.misses + self._pause if self.may_generalize else UNLIMITED
        if len(self._refunds) > 8 * MAX_RECORDINGS:
            self._refunds.clear()
            self._set_ups.clear()
            self._confirmed.clear()
            self._generalized.clear()
        refunds = self._refunds.setdefault(signature, [])
        if run.confirms:
            price = -refunds.pop() if refunds else 0
            account.unconfirmed -= signature not in self._confirmed
            self._confirmed.add(signature)
        elif run.sets_up:
            self._set_ups[signature] += 1
            price = 0 if self._set_ups[signature] <= _MAX_CHEAP_RUNS else PRICE
        else:
            is_first = not refunds and signature not in self._confirmed
            is_cheap = is_first or (run.is_promising and len(refunds) < _MAX_CHEAP_RUNS)
            price = _CHEAP_PRICE if is_cheap else PRICE
            refunds[:] = *refunds[-MAX_ALIKE:], price - _CHEAP_PRICE
        account.credit = min(account.credit, _MAX_CREDIT) - price
        if self.is_spent:
            account.alarm = -UNLIMITED

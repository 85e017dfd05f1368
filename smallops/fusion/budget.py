"""The recompile budget: which calls are worth recording. It goes by counts, so that routes do not depend on the clock.

A recording run takes as long as some tens of calls as written. The entry keeps the `Account`, and has a call recorded
if there is credit, and if its signature has come often enough. That is at once, unless many others are waiting too.
"""

import collections
import ctypes
from typing import NamedTuple

from smallops.dispatch.function import UNLIMITED
from smallops.native.abi.function import SIGHTINGS, Account
from smallops.native.runtime.entry import is_common

MAX_RECORDINGS, MAX_ALIKE = 256, 16  # that are kept: in all, and of one signature
MAX_NODES, MAX_NODES_AT_ONCE, CALLS_BEFORE_A_LONG_RUN = 50_000, 3_000, 64

# A call as written earns 1 and a replay `entry.REPLAY_CREDIT`. A run that will most likely lead to replays is cheaper.
PRICE, _CHEAP = 1000, 250
_START, _START_IF_STRICT, _FULL = 3 * PRICE // 2, 16 * PRICE, 32 * PRICE
_MAX_PROMISES = 4  # the runs of one signature that may be cheap: unconfirmed ones, and those that set something up
_PATIENCE_TO_RECORD, _PATIENCE_TO_DERIVE = 64, 12  # about what each costs, in calls as written
_SIZES_TO_WARN, _GRACE = 10, 8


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
    def __init__(self, strict: bool) -> None:
        self._memory = ctypes.create_string_buffer(Account.nbytes)
        self.account = account = Account(ctypes.addressof(self._memory))
        account.credit, self._is_strict, self._is_silent = _START_IF_STRICT if strict else _START, strict, False
        self._sizes = collections.Counter[tuple[int, ...]]()  # the sightings of the variables' shapes
        self._latest: tuple[int, ...] = ()
        self.expect_families(True)
        self.max_nodes = MAX_NODES if strict else MAX_NODES_AT_ONCE
        self.payments, self._grace = 0, 0 if strict else _GRACE
        self._refunds: dict[tuple[int, ...], list[int]] = {}  # by signature, one for each run that is not confirmed
        self._settled: set[tuple[int, ...]] = set()
        self._set_ups = collections.Counter[tuple[int, ...]]()

    @property
    def is_spent(self) -> bool:
        return self.account.credit < 0

    @property
    def has_met_many_sizes(self) -> bool:
        return max(self.account.unsettled, len(self._sizes)) >= self._sizes_to_warn

    def postpone(self) -> None:
        """A function has turned out to be long. Have it run as written until that has cost as much as recording."""
        self.max_nodes, self.account.credit = MAX_NODES, min(self.account.credit, -CALLS_BEFORE_A_LONG_RUN)
        self.silence()

    def take_grace(self) -> bool:
        """For a few calls after the credit has run out, a run that has been paid for may still be confirmed."""
        self._grace -= 1
        return self._grace >= 0 and self.account.credit > -2 * PRICE

    def silence(self) -> None:
        """Have the entry stop asking about the calls that it would not record."""
        if not self._is_strict:
            self.account.alarm, self._is_silent = UNLIMITED, True

    def expect_families(self, are_likely: bool) -> None:
        """A plan that is worked out from others pays sooner than a recording, and then many sizes are no trouble."""
        account = self.account
        account.max_patience = 0 if self._is_strict else _PATIENCE_TO_DERIVE if are_likely else _PATIENCE_TO_RECORD
        account.min_patience = 0 if are_likely else account.max_patience
        self._sizes_to_warn = MAX_RECORDINGS // 2 if are_likely else _SIZES_TO_WARN
        account.alarm = UNLIMITED if self._is_silent else self._sizes_to_warn

    def count_sizes(self, sizes: tuple[int, ...]) -> bool:
        """Do for the shapes of a call's variables what the entry does for its signature. Return whether it is due."""
        if len(self._sizes) > 8 * MAX_RECORDINGS:
            self._sizes.clear()
        self._sizes[sizes] += 1
        self._latest = sizes
        return not sizes or is_common(self.account, self._sizes[sizes], len(self._sizes) - (() in self._sizes))

    def pay_for_deriving(self, bucket: int) -> None:
        """If the plan is dropped to make room, it has to be earned again."""
        if self._latest:
            self._sizes[self._latest] = 1
        else:
            self.account.sightings[bucket % SIGHTINGS] = 1

    def pay(self, run: Run) -> None:
        account, signature = self.account, run.signature
        self.payments += 1
        if len(self._refunds) > 8 * MAX_RECORDINGS:
            self._refunds.clear()
            self._set_ups.clear()
            self._settled.clear()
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

"""What the process may spend on planning and recording that nobody asked for: one account, in nominal nanoseconds.

It starts with a fixed sum. The entry adds a little for each call that it leaves to torch, and about half of what
each plan saves. Prices come from counts and not from the clock, so that a program takes the same routes at each run.
"""

from typing import NamedTuple

from smallops.native.abi.state import STATE

_US = 1000
START = 120_000 * _US

# What is credited: for a single op, and in a recording for an op and for an instruction.
SAVED_BY_A_CALL = 700
SAVED_BY_AN_OP = 1500
_SAVED_BY_AN_INSTRUCTION = 15
_SAVED_PER_CREDIT = 2

PLAN_PRICE = 300 * _US  # of a single op's
PRICE_OF_A_LOOK = 80 * _US  # at a call that is then not recorded

_spent = 0


class Work(NamedTuple):
    """What one recorded call or stretch of a backward pass has taken."""

    ops: int
    instructions: int = 0  # of those that were observed
    guards: int = 0
    overhead: int = 0  # that of its ops in torch, counted in usual calls
    needs_grad: bool = False  # whether its results do, so that their history is described and planned too

    @property
    def price_of_capture(self) -> int:
        return (700 + (250 if self.needs_grad else 120) * self.ops + 7 * self.instructions + 5 * self.guards) * _US

    @property
    def price_of_lowering(self) -> int:
        return (700 + (600 if self.needs_grad else 200) * self.ops) * _US

    @property
    def saving(self) -> int:
        """What each replay is credited with."""
        return SAVED_BY_AN_OP * self.overhead + _SAVED_BY_AN_INSTRUCTION * self.instructions

    @property
    def calls_to_pay(self) -> int:
        """How many replays save what it takes to record twice and to lower."""
        return (2 * self.price_of_capture + self.price_of_lowering) // max(_SAVED_PER_CREDIT * self.saving, 1)


def balance() -> int:
    return STATE.allowance


def spend(price: int) -> None:
    global _spent
    STATE.allowance -= price
    _spent += price


def earnings() -> int:
    """Return a total that grows by what the entry adds."""
    return STATE.allowance + _spent


def take_back(earned: int) -> None:
    STATE.allowance -= earned


def reset() -> None:
    spend(STATE.allowance - START)

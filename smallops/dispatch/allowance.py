"""The allowance: what the process may spend on unasked plans and recordings, in nominal nanoseconds.

It starts with a fixed sum. The entry adds a little for each call that it leaves to torch, and about half of what
each plan saves. Prices come from counts and not from the clock, so that a program takes the same routes at each run.
"""

from typing import NamedTuple

from smallops.native.abi.state import STATE

_US = 1000
START = 120_000 * _US
SURPLUS = 320_000 * _US  # a recording that is slow to pay for itself waits until this much has been saved up

# The credit for a planned call of a single op, and for each op and each Python instruction that a replay spares.
SAVED_BY_A_CALL = 700
SAVED_BY_AN_OP = 1500
_SAVED_BY_AN_INSTRUCTION = 15
_SAVED_PER_CREDIT = 2

PLAN_PRICE = 300 * _US  # to plan a single op
PRICE_OF_A_LOOK = 80 * _US  # to look at a call without making a new plan for it

_FREE_INSTRUCTIONS = 1500
_INSTRUCTIONS_PER_OP = 200

_spent = 0


class Work(NamedTuple):
    """The size of one recorded call or backward segment, from which its prices follow."""

    ops: int
    instructions: int = 0  # Python instructions that were observed
    guards: int = 0
    overhead: int = 0  # torch's overhead for its ops, in units of one usual call
    needs_grad: bool = False  # whether its results need grad, so that their history is planned too

    @property
    def is_mostly_python(self) -> bool:
        return self.instructions > _FREE_INSTRUCTIONS + _INSTRUCTIONS_PER_OP * self.ops

    @property
    def price_of_capture(self) -> int:
        return (700 + (250 if self.needs_grad else 120) * self.ops + 7 * self.instructions + 5 * self.guards) * _US

    @property
    def price_of_lowering(self) -> int:
        return (700 + (600 if self.needs_grad else 200) * self.ops) * _US

    @property
    def saving(self) -> int:
        """The credit for each replay."""
        return SAVED_BY_AN_OP * self.overhead + _SAVED_BY_AN_INSTRUCTION * self.instructions

    @property
    def calls_to_pay(self) -> int:
        """The number of replays that pay for two captures and one lowering."""
        return (2 * self.price_of_capture + self.price_of_lowering) // max(_SAVED_PER_CREDIT * self.saving, 1)


def balance() -> int:
    return STATE.allowance


def has_surplus() -> bool:
    return STATE.allowance >= SURPLUS


def spend(price: int) -> None:
    global _spent
    STATE.allowance -= price
    _spent += price


def earnings() -> int:
    """Return a running total of the entry's credits. Only differences between two readings have meaning."""
    return STATE.allowance + _spent


def take_back(earned: int) -> None:
    STATE.allowance -= earned


def reset() -> None:
    spend(STATE.allowance - START)

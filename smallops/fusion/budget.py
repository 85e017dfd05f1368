"""The recompile budget, which keeps a function that never settles from being recorded at every call."""

from smallops.native.abi.function import Function

MAX_RECORDINGS, MAX_ALIKE = 64, 8  # that are kept: in all, and of one signature

# The entry adds one to the budget at each call. A recording costs more if the one before it was never used.
_PRICE, _PRICE_IN_VAIN = 250, 2000
FULL = MAX_RECORDINGS * _PRICE


class Budget:
    def __init__(self) -> None:
        self.payments = 0
        self._left = FULL  # after the latest recording
        self._prepaid: set[tuple[int, ...]] = set()  # the signatures whose only run so far filled a cache

    def pay(
        self, account: Function, signature: tuple[int, ...], is_first: bool, made_plan: bool, filled_cache: bool
    ) -> None:
        """Pay for a recording. `is_first` says that it succeeded, and that no other of its signature has."""
        self.payments += 1
        price = _PRICE_IN_VAIN if account.budget <= self._left + 1 and not is_first else _PRICE
        if made_plan and signature in self._prepaid:
            self._prepaid.remove(signature)
            price = 0
        elif filled_cache and signature not in self._prepaid:
            self._prepaid.add(signature)
            price = _PRICE
        account.budget = self._left = min(account.budget, FULL) - price

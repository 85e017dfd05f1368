"""Makes signal handlers and the garbage collector wait while a call is recorded."""

import _signal  # type: ignore[import-not-found]  # `signal` would convert each result to an enum
import contextlib
import ctypes
import gc
import signal
import threading
from types import FrameType

from smallops.system.interruptions import python_handlers

_SIGACTION_BYTES = 256  # more than any system's struct
_sigaction = getattr(ctypes.pythonapi, "sigaction", lambda *_: None)  # Windows has none


class Interruptions:
    """Holds back signal handlers and the garbage collector from `defer` until `deliver`, as a call of C code does."""

    def __init__(self) -> None:
        self._handlers = python_handlers() if threading.current_thread() is threading.main_thread() else {}
        self._pending: dict[int, FrameType | None] = {}
        self._is_deferring = False
        self._was_collecting = False

    def defer(self) -> None:
        self._is_deferring = True
        self._was_collecting = gc.isenabled()
        gc.disable()
        for number in self._handlers:
            _set_python_handler(number, self._on_signal)

    def raise_if_interrupted(self) -> None:
        """Raise `KeyboardInterrupt` for a pending Ctrl-C. Its default handler only raises, so it need not wait."""
        if signal.SIGINT in self._pending and self._handlers[signal.SIGINT] is signal.default_int_handler:
            del self._pending[signal.SIGINT]
            raise KeyboardInterrupt

    def deliver(self) -> None:
        """Put the handlers back, and call each whose signal came meanwhile. Any of them may raise."""
        if self._was_collecting:
            self._was_collecting = False
            gc.enable()
        with contextlib.ExitStack() as steps:  # it runs them in reverse order, even if one raises
            for number in self._handlers if self._is_deferring else ():
                steps.callback(self._call_if_pending, number)
            steps.callback(setattr, self, "_is_deferring", False)
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) == self._on_signal:  # a module may have set its own meanwhile
                    steps.callback(_set_python_handler, number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._pending[number] = frame
        if not self._is_deferring:  # another handler has saved this one, and chains to it
            self._call_if_pending(number)

    def _call_if_pending(self, number: int) -> None:
        if number in self._pending:
            self._handlers[number](number, self._pending.pop(number))


def _set_python_handler(number: int, handler: object) -> None:
    """Set a signal's Python handler, but keep its C handler, which may belong to `faulthandler` or the like."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)

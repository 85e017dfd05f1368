"""Has the interpreter report this thread's frames and instructions, beside any profiler."""

import sys
import threading
from collections.abc import Callable, Container
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, ClassVar, Protocol

from smallops.dispatch.trees import Args, Kwargs
from smallops.native.abi import python_api
from smallops.system.interruptions import fork_safe_lock

_installing = fork_safe_lock()  # `settrace` raises if an audit hook lets another thread into it


class Listener(Protocol):
    def enters(self, frame: FrameType) -> Container[int]:
        """Note that a frame starts or resumes. Return the offsets of the instructions that are wanted."""

    def executes(self, frame: FrameType, offset: int) -> bool:
        """Note that an instruction is about to run. Return False if it is never wanted, in any frame."""


def call_muted(function: Callable[..., object], /, *args: object) -> Any:
    """Make a call with the thread's trace and profile hooks suspended, so that it runs at full speed."""
    state = python_api.current_thread_state()
    python_api.suspend_tracing(state)
    try:
        return function(*args)
    finally:
        python_api.resume_tracing(state)


def call_unmuted(function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Within `call_muted`, make a call that the hooks see."""
    state = python_api.current_thread_state()
    profiler = sys.getprofile()
    if is_strict := type(profiler) in (FunctionType, MethodType):  # `profile` insists on having seen each caller
        sys.setprofile(None)
    python_api.resume_tracing(state)
    try:
        return function(*args, **kwargs)
    finally:
        python_api.suspend_tracing(state)
        if is_strict:
            sys.setprofile(profiler)


class _TraceFunction:
    """The tracer for Python 3.11, which has one trace function a thread. No capture starts while that is taken.

    Attributes:
        is_complete: Whether no event can have been missed. It is final once the tracer has stopped.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._frames: dict[int, FrameType] = {}  # the traced frames that are running, by id
        self._is_on = self.is_complete = True
        self._hook = self._on_call
        with _installing:
            sys.settrace(self._hook)

    @staticmethod
    def is_taken() -> bool:
        return sys.gettrace() is not None

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            is_installed = sys.gettrace() is self._hook  # an exception in it removes it, and so does a debugger
            self.is_complete = is_installed and not self._frames
            while self._frames:  # so that a debugger which starts now hears of their lines
                _release(self._frames.popitem()[1])
            if is_installed:
                with _installing:
                    sys.settrace(None)

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        if not (wanted := self._listener.enters(frame)):
            return None
        frame.f_trace_opcodes = True
        frame.f_trace_lines = False
        self._frames[id(frame)] = frame

        def on_event(frame: FrameType, event: object, _: object) -> None:
            if event == "opcode" and frame.f_lasti in wanted and self._is_on:
                self._listener.executes(frame, frame.f_lasti)
            elif event == "return":  # or a generator yields, which may next run outside the recording
                _release(self._frames.pop(id(frame), frame))

        return on_event


def _release(frame: FrameType) -> None:
    frame.f_trace_opcodes = False
    frame.f_trace_lines = True
    if getattr(frame.f_trace, "__module__", None) == __name__:  # or else it is a debugger's
        frame.f_trace = None


class _Monitor:
    """The tracer from Python 3.12 on. Its events are for all threads, so running captures share one tool id."""

    _lock = fork_safe_lock()
    _listeners: ClassVar[dict[int, Listener]] = {}  # by thread
    _watched: ClassVar[dict[int, CodeType]] = {}
    _tool: ClassVar[int | None] = None

    def __init__(self, listener: Listener) -> None:
        self._thread = threading.get_ident()
        with self._lock:
            if not self._listeners:
                self._claim()
            self.is_complete = self._is_on = self._tool is not None and self._thread not in self._listeners
            if self._is_on:
                self._listeners[self._thread] = listener

    @classmethod
    def is_taken(cls) -> bool:
        """Return whether a capture is following this thread, as one may for a while after it has given up."""
        return threading.get_ident() in cls._listeners

    def stop(self) -> None:
        with self._lock:
            if self._is_on:
                self._is_on = False
                del self._listeners[self._thread]
                if not self._listeners:
                    self._release()

    @classmethod
    def _claim(cls) -> None:
        # The lower numbers are by convention those of debuggers, coverage tools and profilers.
        cls._tool = next((tool for tool in (4, 3, 5) if _monitoring.get_tool(tool) is None), None)
        if cls._tool is not None:
            events = _monitoring.events
            _monitoring.use_tool_id(cls._tool, "smallops")
            _monitoring.register_callback(cls._tool, events.INSTRUCTION, cls._on_instruction)
            for event in (events.PY_START, events.PY_RESUME, events.PY_THROW):
                _monitoring.register_callback(cls._tool, event, cls._on_start)
            _monitoring.set_events(cls._tool, events.PY_START | events.PY_RESUME | events.PY_THROW)

    @classmethod
    def _release(cls) -> None:
        _monitoring.set_events(cls._tool, 0)
        while cls._watched:
            _monitoring.set_local_events(cls._tool, cls._watched.popitem()[1], 0)
        _monitoring.free_tool_id(cls._tool)

    @classmethod
    def _on_start(cls, code: CodeType, *_: object) -> None:
        listener = cls._listeners.get(threading.get_ident())
        is_wanted = listener and listener.enters(sys._getframe(1))
        # The listener may have stopped within `enters`.
        if is_wanted and id(code) not in cls._watched and threading.get_ident() in cls._listeners:
            _monitoring.set_local_events(cls._tool, code, _monitoring.events.INSTRUCTION)
            cls._watched[id(code)] = code

    @classmethod
    def _on_instruction(cls, _: CodeType, offset: int) -> object:
        listener = cls._listeners.get(threading.get_ident())
        return _monitoring.DISABLE if listener and not listener.executes(sys._getframe(1), offset) else None


_monitoring: Any = getattr(sys, "monitoring", None)
Tracer: Any = _Monitor if _monitoring else _TraceFunction

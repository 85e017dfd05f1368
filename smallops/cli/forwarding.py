"""Runs a program as the launcher's child, and passes on the signals that are meant for it.

The two share a process group, so a terminal's Ctrl-C reaches both, whereas `kill -INT pid` reaches only the launcher.
A handler cannot tell these apart. So a third process in the group, the *witness*, says whether it got the signal too.
"""

import contextlib
import signal
import subprocess
import sys

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")

# It answers each byte with whether a SIGINT has come since the last. Its signals are blocked, so they stay pending.
_WITNESS = """
import os, signal
signal.signal(signal.SIGINT, signal.SIG_DFL)  # an ignored signal may be dropped
while os.read(0, 1):
    if has_come := signal.SIGINT in signal.sigpending():
        signal.sigwait([signal.SIGINT])
    os.write(1, b"y" if has_come else b"n")
"""


def wait_for(command: list[str], variables: dict[str, str]) -> int:
    """Run a command to its end, and return its status. Afterwards the launcher ignores SIGINT."""
    with (
        contextlib.nullcontext() if sys.platform == "win32" else _start_witness() as witness,
        subprocess.Popen(command, env=variables, close_fds=False) as program,
    ):

        def on_interrupt(number: int, _: object) -> None:
            if witness and not _was_interrupted(witness):  # on Windows, it always comes from the console
                program.send_signal(number)

        signal.signal(signal.SIGINT, on_interrupt)
        for name in _PASSED_ON:
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda number, _: program.send_signal(number))
        status = program.wait()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return status


def _start_witness() -> subprocess.Popen[bytes]:
    """Start the witness. It ends when its input is closed, and so at the latest with the launcher."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # which it inherits
    try:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _was_interrupted(witness: subprocess.Popen[bytes]) -> bool:
    assert witness.stdin is not None
    assert witness.stdout is not None
    with contextlib.suppress(BrokenPipeError):  # it may have been killed
        witness.stdin.write(b"?")
    return witness.stdout.read(1) == b"y"

"""Runs a program as the launcher's child, and passes on the signals that are meant for it.

The two share a process group, so a terminal's Ctrl-C reaches both, whereas `kill -INT pid` reaches only the launcher.
A handler cannot tell these apart. So a third process in the group, the *witness*, says whether it got the signal too.
"""

import contextlib
import signal
import subprocess
import sys

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")

# It is sent a signal's number, and answers whether that has come. Its signals are blocked, so they stay pending.
_WITNESS = """
import os, signal
signal.signal(signal.SIGINT, signal.SIG_DFL)  # an ignored signal may be dropped
while numbers := list(os.read(0, 1)):
    if has_come := numbers[0] in signal.sigpending():
        signal.sigwait(numbers)
    os.write(1, b"y" if has_come else b"n")
"""


def wait_for(command: list[str], variables: dict[str, str]) -> int:
    """Run a command to its end, and return its status. Afterwards the launcher ignores SIGINT."""
    with (
        contextlib.nullcontext() if sys.platform == "win32" else _start_witness() as witness,
        subprocess.Popen(command, env=variables, close_fds=False) as program,
    ):

        def pass_on(number: int, _: object) -> None:
            # On Windows, SIGINT always comes from the console.
            if not (_has_had(witness, number) if witness else number == signal.SIGINT):
                program.send_signal(number)

        for name in _PASSED_ON:
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), pass_on)
        status = program.wait()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        witness = None  # it is about to end
        return status


def _start_witness() -> subprocess.Popen[bytes]:
    """Start the witness. It ends when its input is closed, and so at the latest with the launcher."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # which it inherits
    try:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _has_had(witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin is not None
    assert witness.stdout is not None
    with contextlib.suppress(BrokenPipeError):  # it may have been killed
        witness.stdin.write(bytes([number]))
    return witness.stdout.read(1) == b"y"

"""Tells someone at a terminal what a wait is for. Pipes and logs get nothing."""

import contextlib
import functools
import multiprocessing
import sys


@functools.cache
def say_once(message: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # the stream may be None, or closed
        if sys.stderr.isatty() and not multiprocessing.parent_process():  # or each worker would repeat it
            print(f"smallops: {message}", file=sys.stderr, flush=True)

import contextlib

import pytest

import smallops
from smallops.engine import passes, segments
from smallops.patching import backward, hot_methods, interceptors
from tests.support import NATIVE


@contextlib.contextmanager
def impatient(record=True):
    """`accelerate`, with a new engine, and with plans and recordings made after a few calls."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "_WARM_UP", 0)
        patch.setattr(backward, "_engine", passes.Engine())
        for name in ("_MIN_PATIENCE", "_MAX_PATIENCE"):
            patch.setattr(segments, name, 0)
        for name, value in {"_MIN_PERIOD": 1, "_MAX_PERIOD": 1, "_JITTER": 1}.items():
            patch.setattr(hot_methods, name, value)
        patch.setattr(interceptors, "CALLS_BEFORE_RECORDING", 1)
        patch.setattr(interceptors, "_CALLS_BETWEEN_REVIEWS", 8)
        with smallops.accelerate(record=record):
            yield


def reasons(profile, name):
    return {reason for each, _, reason in profile.calls if each == name}


def replayed(call):
    """Return the methods that were replayed during a call."""
    with smallops.profile() as profile:
        call()
    return {name for name, _, reason in profile.calls if "one plan" in reason and not name.endswith(".backward")}


def if_native(*names):
    return set(names if NATIVE else ())

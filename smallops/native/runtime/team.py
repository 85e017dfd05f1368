"""Says how many of torch's threads a kernel may use now, by keeping an account of what they have gained.

A parallel region ends only when every thread has come to it. So where other processes have the cores, it can take a
hundred times as long as the work. Once such losses outweigh the recent gains, kernels keep to one thread for a while.
Threads that do not hold the GIL may race for the account, which can cost only speed.
"""

from smallops.compiler.primitives import call_address
from smallops.compiler.structs import Struct
from smallops.native.abi import libtorch
from smallops.native.abi.openmp import OPENMP

# These three are in nanoseconds.
_STAKE = 500_000  # what a trial may lose, so that waking the threads does not end it
_MAX_BALANCE = 20_000_000  # enough to outlast a thread's being descheduled once
_MAX_PAUSE = 4_000_000_000
_PAUSE_PER_LOSS = 8  # for each thread, since all of them spin for a while and so slow the other processes too
_MAX_GROWTH = 16  # so that small losses, which short steps can add up to, never bring a long pause


class Account(Struct):
    balance: int  # the time gained less the time lost
    pause: int  # the length of the latest pause, or zero if the threads have paid well since
    resumes_at: int
    regions: int  # how many have been run


ACCOUNT = Account.singleton()


def size() -> int:
    """Return the number of threads in this thread's next parallel region.

    It does not depend on the work, since the runtime ends the threads that a smaller region leaves out.
    """
    if not OPENMP.run_on_team or call_address(OPENMP.is_in_parallel) & 1:
        return 1
    return min(libtorch.thread_count(), OPENMP.cores)


def is_paused(time: int) -> bool:
    return time < ACCOUNT.resumes_at


def note_region(gain: int, threads: int, time: int) -> None:
    """Add what a region has gained over one thread, which may be negative. Pauses grow while trials keep failing."""
    ACCOUNT.regions += 1
    ACCOUNT.balance = min(ACCOUNT.balance + gain, _MAX_BALANCE)
    if ACCOUNT.balance == _MAX_BALANCE:
        ACCOUNT.pause = 0
    elif ACCOUNT.balance < -_STAKE:
        least = -ACCOUNT.balance * _PAUSE_PER_LOSS * threads
        ACCOUNT.pause = min(max(2 * ACCOUNT.pause, least), min(_MAX_GROWTH * least, _MAX_PAUSE))
        ACCOUNT.resumes_at = time + ACCOUNT.pause
        ACCOUNT.balance = 0

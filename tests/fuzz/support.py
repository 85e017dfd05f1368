import collections
import warnings


def tally(check, seeds):
    """Return how many seeds gave each outcome. The programs' own warnings are of no interest."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collections.Counter(map(check, seeds))

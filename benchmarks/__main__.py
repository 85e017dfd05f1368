"""Prints one module's races without asv: `python -m benchmarks rl [PART OF A CASE'S NAME]`."""

import importlib
import sys

from .races import race

if __name__ == "__main__":
    module, *wanted = sys.argv[1:]
    for name, case in importlib.import_module(f".bench_{module}", __package__).CASES.items():
        if all(part in name for part in wanted):
            seconds = race(case)
            ours = seconds.pop("smallops")
            rivals = "; ".join(f"{time / ours:.2f}x {rival} ({time * 1e6:,.1f})" for rival, time in seconds.items())
            print(f"{name}: {ours * 1e6:,.2f} us; {rivals}", flush=True)

"""Views under `accelerate`, against the same lines without it."""

import functools

import torch

import smallops
from smallops.tuning.timing import statement

from .races import _Races

LINES = ("x[3]", "x[:, 1]", "x[2:5]", "x.view(-1)", "x.unsqueeze(0)", "x.t()", "x.detach()", "[x[i] for i in range(8)]")


def _case(line):
    runner = statement(line, x=torch.rand(8, 4))
    return {"smallops": smallops.accelerate()(runner), "torch": runner}


CASES = {line: functools.partial(_case, line) for line in LINES}


class Views(_Races, cases=CASES, rivals=["torch"]):
    def setup_cache(self):
        return self.measure()

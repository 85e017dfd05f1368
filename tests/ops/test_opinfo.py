import json

import pytest

from tests.support import run_python
from tools.generate import ROOT

pytestmark = pytest.mark.native


def test_torchs_conformance_inputs_give_torchs_answers_and_mostly_take_a_fast_route():
    """This is one test, so that only one worker spends the minutes on it."""
    program = "from tests.ops import opinfo; opinfo.main([])"
    report = json.loads(run_python(program, timeout=1800, PYTHONPATH=str(ROOT)).stdout.splitlines()[-1])
    assert report["checked"] > 5000
    assert not report["failures"], "\n".join(report["failures"])
    assert sum(report["fast"].values()) >= 0.7 * sum(report["samples"].values())
    assert report["variants"]["fast"] > max(report["variants"]["torch"], 1000)

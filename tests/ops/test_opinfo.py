import json

import pytest

from tests.support import run_python
from tools.generate import ROOT

pytestmark = pytest.mark.native


@pytest.fixture(scope="module")
def report():
    program = "from tests.ops import opinfo; opinfo.main([])"
    return json.loads(run_python(program, timeout=1800, PYTHONPATH=str(ROOT)).stdout.splitlines()[-1])


def test_torchs_conformance_inputs_give_torchs_answers(report):
    assert report["checked"] > 5000
    assert not report["failures"], "\n".join(report["failures"])


def test_seven_in_ten_samples_take_a_fast_route(report):
    assert sum(report["fast"].values()) >= 0.7 * sum(report["samples"].values())


def test_most_method_and_operator_variants_are_accelerated(report):
    assert report["variants"]["fast"] > max(report["variants"]["torch"], 1000)

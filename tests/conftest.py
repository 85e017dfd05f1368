import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("SMALLOPS_CACHE_DIR", str(Path(__file__).parent.parent / ".cache"))

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=30, derandomize=True, **_common)
settings.register_profile("thorough", max_examples=600, **_common)
settings.load_profile("quick")

pytest.register_assert_rewrite("tests.support")


def pytest_runtest_setup(item):
    from tests.support import NATIVE

    if item.get_closest_marker("native") and not NATIVE:
        pytest.skip("needs native mode")

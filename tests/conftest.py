import inspect
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

os.environ.setdefault("SMALLOPS_CACHE_DIR", str(Path(__file__).parent.parent / ".cache"))
# Neither the developer's own file nor a new measurement of the defaults may change what is tested.
os.environ["SMALLOPS_THRESHOLDS"] = str(Path(__file__).with_name("no_thresholds.toml"))

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=30, derandomize=True, phases=[Phase.generate], **_common)
settings.register_profile("thorough", max_examples=600, **_common)
settings.load_profile("quick")

pytest.register_assert_rewrite("tests.support")

_invalid_graphs = []  # the verifier's messages that have yet to fail a test


@pytest.fixture(autouse=True, scope="session")
def _fixed_thresholds():
    from smallops import thresholds

    thresholds.set(numba=1 << 15, numpy=1 << 17)
    thresholds.set("sort", numba=512)
    thresholds.set("argsort", numba=512)
    thresholds.set("functional.linear", numba=1 << 17)
    thresholds.set("mm", numba=1 << 17)


@pytest.fixture(autouse=True, scope="session")
def _native_code_is_marked():
    """Fail any test that compiles one of smallops' functions which does not show that it is native code."""
    from smallops.compiler import dependencies

    def take_apart(item, original=dependencies._take_apart):
        if inspect.isfunction(item) and item.__module__.startswith("smallops.") and item.__name__ != "<lambda>":
            is_plain_to_see = item.__module__.startswith(("smallops.kernels.", "smallops.native.runtime."))
            assert is_plain_to_see or hasattr(item, "is_compiled"), f"{item} needs @compiled"
        return original(item)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dependencies, "_take_apart", take_apart)
        yield


@pytest.fixture(autouse=True, scope="session")
def _graphs_are_verified():
    """Verify every graph after capture and after each pass."""
    from smallops.graph import passes, verifier

    def verify(graph, stage):
        try:
            verifier.verify(graph)
        except Exception as error:
            _invalid_graphs.append(f"invalid graph after {stage}: {error!r}")
            raise  # lowering it could corrupt memory

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "after_stage", verify)
        yield


@pytest.fixture(autouse=True)
def _validating_distributions():
    import torch

    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile and TorchRL turn it off


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_opinfo.py")  # the longest first, or a worker would wait for it


def pytest_runtest_setup(item):
    from tests.support import NATIVE

    if item.get_closest_marker("native") and not NATIVE:
        pytest.skip("needs native mode")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Fail a test in which a graph was invalid, even if smallops or the test has caught the verifier's error."""
    try:
        return (yield)
    finally:
        if _invalid_graphs:
            report = "\n".join(dict.fromkeys(_invalid_graphs))
            _invalid_graphs.clear()
            pytest.fail(report)


pytest_runtest_teardown = pytest_runtest_call

"""Starting up: in any mode, from any context, and with anything missing."""

import textwrap
from pathlib import Path

import pytest
import torch

from smallops.native.abi import libtorch, probe
from tests.support import run_python
from tools.generate import ROOT

pytestmark = pytest.mark.native

# Prints the route, the warnings and the reason.
CALLS = """
import warnings, torch, smallops
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    with smallops.profile() as profile:
        for _ in range(2):
            assert smallops.mul(torch.ones(3), 2).tolist() == smallops.add_(torch.ones(3), 1).tolist() == [2, 2, 2]
decision = smallops.explain(smallops.mul, torch.ones(3), 2)
assert profile.routes == {decision.route: 4}
print(decision.route, sum("smallops" in str(warning.message) for warning in caught), decision.reason)
"""


def outcome(setup="", **environment):
    return run_python(textwrap.dedent(setup) + CALLS, **environment).stdout


@pytest.mark.parametrize("mode", ["portable", "off", "OFF"])
def test_a_mode_can_be_forced(mode):
    assert outcome(SMALLOPS_MODE=mode).startswith(f"torch 0 smallops is in {mode.lower()} mode")


@pytest.mark.parametrize("variable", ["SMALLOPS_MODE", "SMALLOPS_REUSE"])
def test_a_misspelt_setting_is_named(variable):
    program = """
        import pytest, smallops
        with pytest.raises(ValueError) as error:
            smallops.mul(1, 2)
        print(error.value)
    """
    assert run_python(program, **{variable: "of"}).stdout.startswith(f"{variable} must be one of")


def test_numba_disabled():
    assert outcome(NUMBA_DISABLE_JIT="1").startswith("torch 1 smallops is in portable mode: NUMBA_DISABLE_JIT")


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("import sys; sys.modules['llvmlite'] = None", "llvmlite cannot be used"),
        (
            "from smallops.native.abi import libtorch as t; t.SYMBOLS[t.wrap_handle] = ('c10', 'gone')",
            "gone was not found",
        ),
        ("import torch; torch.Tensor.storage_offset = lambda self: 5", "a tensor's offset did not verify"),
        ("import torch; del torch._lazy_clone", "_lazy_clone"),
    ],
)
def test_a_failure_ends_in_portable_mode_with_one_warning(setup, cause):
    printed = outcome(setup)
    assert printed.startswith("torch 1 smallops is in portable mode")
    assert cause in printed


def test_ops_need_only_llvmlite_of_numba(tmp_path):
    assert outcome("import sys; sys.modules['numba'] = None", SMALLOPS_CACHE_DIR=str(tmp_path)).startswith("numba 0")


def test_numbas_settings_change_no_kernel(tmp_path):
    assert outcome(SMALLOPS_CACHE_DIR=str(tmp_path), NUMBA_OPT="0", NUMBA_LOOP_VECTORIZE="0").startswith("numba 0")
    compiled = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in compiled:
        path.unlink()
    outcome(SMALLOPS_CACHE_DIR=str(tmp_path))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == compiled


@pytest.mark.parametrize(
    "context",
    [
        "torch.inference_mode()",
        "torch.device('meta')",
        "torch.autocast('cpu')",
        "torch.autograd.forward_ad.dual_level()",
    ],
)
def test_the_first_call_may_come_in_any_mode(context):
    setup = f"""
        import torch, smallops
        torch.set_default_dtype(torch.float64)
        with {context}:
            smallops.mul(torch.ones(3), 2)
    """
    assert outcome(setup).startswith("numba 0")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_default_dtype_may_have_no_kernels(dtype):
    setup = f"""
        import torch, smallops
        x = torch.ones(3)
        torch.set_default_dtype(torch.{dtype})
        assert smallops.explain(smallops.mul, x, x).route == "numba"
        torch.set_default_dtype(torch.float32)
    """
    assert outcome(setup).startswith("numba 0")


def test_threads_may_start_at_once():
    run_python("""
        import torch, smallops
        from concurrent.futures import ThreadPoolExecutor
        with smallops.profile() as profile, ThreadPoolExecutor(8) as threads:
            results = list(threads.map(lambda n: smallops.mul(torch.ones(3), n).sum().item(), range(8)))
        assert results == [3 * n for n in range(8)] and profile.routes == {"numba": 8}
    """)


def test_nothing_is_patched_or_set():
    run_python("""
        import gc, sys, torch
        def state():
            settings = torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(), gc.isenabled()
            return dict(vars(torch.Tensor)), torch.mul, torch.get_rng_state().tolist(), settings
        before, callbacks = state(), list(gc.callbacks)
        import smallops
        assert gc.callbacks == callbacks
        assert not {"numba", "llvmlite", "rich", "matplotlib", "tomli_w"} & set(sys.modules)
        smallops.tanh(torch.ones(3))
        assert state() == before and "torch._dynamo" not in sys.modules
    """)


def test_a_forked_child_and_a_dying_interpreter_can_call_ops():
    program = """
        import os, torch, smallops
        class Last:
            def __del__(self, mul=smallops.mul, x=torch.ones(1), write=os.write):
                write(1, b"%d" % mul(x, 2).item())
        smallops.mul(torch.ones(1), 2)
        if os.fork() == 0:
            os._exit(int(smallops.add(torch.ones(1), 2).item()))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
        smallops.last = Last()
    """
    assert run_python(program).stdout == "2"


def test_every_field_and_symbol_may_fail():
    done = run_python("from tests.native import failing_probe; failing_probe.main()", PYTHONPATH=str(ROOT))
    *failures, count = done.stdout.splitlines()
    assert not failures, done.stderr
    assert int(count) > 100


def test_a_misplaced_byte_is_refused_wherever_objects_lie():
    run_python("""
        import pytest
        from smallops.native.abi import libtorch, probe, search, verify
        functions, dicts = probe.probe(), []
        # The top byte of an address is always zero. Its bottom byte is too, now and then.
        libtorch.PyTensor.place(inline_attributes=libtorch.PyTensor.fields["attributes"].offset + 7)
        for _ in range(100):
            dicts.append({})  # so that the next one lies elsewhere
            with pytest.raises(search.ProbeError, match="inline attributes"):
                verify.verify(functions)
    """)


@pytest.mark.parametrize("name", ["libc10.dylib", "c10.dll"])
def test_libraries_are_found_by_other_platforms_names(name, tmp_path, monkeypatch):
    address = probe.symbol_address(*libtorch.SYMBOLS[libtorch.thread_state])
    [library] = (Path(torch.__file__).parent / "lib").glob("*c10.[sd][oyl]*")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / name).symlink_to(library)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert probe.symbol_address(*libtorch.SYMBOLS[libtorch.thread_state]) == address


def test_the_search_for_the_threads_keys_reads_no_unmapped_memory():
    assert not probe.holds_included_keys(8)

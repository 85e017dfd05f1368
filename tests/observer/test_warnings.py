"""A warning that Python or torch would give is given, as often and from the same line."""

import contextlib
import os
import warnings

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import smallops
from tests.fusion.support import recorded, replayed, settle, warns_once
from tests.support import run_python

pytestmark = pytest.mark.native

X = torch.ones(2, 2)
ZEROS = np.zeros(2)


def own(x):
    warnings.warn("mine", stacklevel=1)
    return x + 1


def blaming_the_caller(x):
    warnings.warn("yours", FutureWarning, stacklevel=2)
    return x + 1


def silenced(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return own(x)


def collecting(x):
    with warnings.catch_warnings(record=True) as caught:
        own(x)
    return x + len(caught)


REPLAYED = [own, blaming_the_caller, lambda x: blaming_the_caller(x) + 1, lambda x: F.softmax(x), silenced]
REPLAYED += [lambda x: torch.range(0, 1) + x, lambda x: torch.tensor(x) + 1]
AS_WRITTEN = [
    collecting,
    lambda x: x[:1].std(0),
    lambda x: torch.add(x, 1, out=torch.ones(1)),
    lambda x: x[torch.ones(2, dtype=torch.uint8)],
]


def given(function, action, last=contextlib.nullcontext):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        warnings.filterwarnings("ignore", "smallops")
        for index in range(6):
            with last() if index == 5 else contextlib.nullcontext():
                function(X)
    return [(str(each.message), each.category, each.filename, each.lineno) for each in caught]


@pytest.mark.parametrize("action", ["always", "default", "ignore"])
@pytest.mark.parametrize("program", REPLAYED + AS_WRITTEN)
def test_the_same_warnings(program, action):
    fused = smallops.fuse(program)
    last = replayed if program in REPLAYED else contextlib.nullcontext
    assert given(fused, action, last) == given(program, action)
    assert given(fused, "always") == given(program, "always")


@pytest.mark.parametrize("program", [each for each in REPLAYED + AS_WRITTEN if each is not silenced])
def test_warnings_that_become_errors(program):
    given(fused := smallops.fuse(program), "ignore")
    for _ in range(3):
        with pytest.raises(Warning, match=r"^(?!smallops)"):
            given(fused, "error")


ARITHMETIC = [
    lambda x, value: x * float(np.log(value)),
    lambda x, value: x * float(1 / np.float64(value)),
    lambda x, value: (1 / np.float32(value), x + 1)[1],
    lambda x, value: 1 / (x * value).numpy(),
    lambda x, value: ((x / value).numpy() * np.array([1, -1])).sum(),
    lambda x, value: torch.from_numpy((x / value).numpy().astype(np.int64)),
    lambda x, value: (array := (x * value).numpy())[array > 0].mean(),
    lambda x, value: (array := (x * value).numpy()).mean(where=array > 0),
    lambda x, value: x + float(np.log(ZEROS)[0]),
    lambda x, value: x + float((1 / ZEROS)[0]),
    lambda x, value: (x.add_(1), np.log(x.numpy() * value))[1],
]


@pytest.mark.parametrize("values", [(1.0, 2.0, 3.0, 4.0, 0.0, 0.0, 5.0), (1.0, 0.0, 2.0, 0.0, 0.0, 0.0, 3.0)])
@pytest.mark.parametrize("program", ARITHMETIC)
def test_numpys_arithmetic(program, values):
    def history(function):
        x = X.clone()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "smallops")
            results = [str(function(x, value)) for value in values]
        return results, x.tolist(), [(str(each.message), each.filename, each.lineno) for each in caught]

    assert history(smallops.fuse(program)) == (expected := history(program))
    assert expected[-1]


def test_a_constant_that_only_later_callers_mind():
    fused = smallops.fuse(lambda x: x + float(np.log(ZEROS)[0]))
    with np.errstate(all="ignore"), warns_once("warning", "constants"):
        [fused(X) for _ in range(4)]
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        fused(X)


def test_a_constant_whose_warning_the_function_silences():
    def program(x):
        with np.errstate(divide="ignore"):
            return x + float(np.log(ZEROS)[0])

    assert recorded(program, X)(X).isneginf().all()


def test_what_the_caller_has_numpy_ignore_is_replayed():
    fused = smallops.fuse(lambda x: np.log(x.numpy()), strict=True)
    with np.errstate(divide="ignore"):
        settle(fused, X)
        with replayed():
            assert np.isneginf(fused(X * 0)).all()


ONCE = ["x.flip(0).T", "torch.meshgrid(x[0, 0], x[0, 0])[0] + 1"]
ONCE += ["float(x.sum().requires_grad_())"] * (torch.__version__ >= "2.11")


@pytest.mark.parametrize("call", ONCE)
def test_one_that_torch_gives_once(call):
    program = f"""
        import pytest, torch, warnings, smallops
        from tests.fusion.support import replayed
        fused, x = smallops.fuse(lambda x: {call}), torch.ones(2, 2, 2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                fused(x)
            with replayed():
                fused(x)
        assert len(caught) == 1 and "smallops" not in caught[0].filename, [str(each) for each in caught]
        torch.set_warn_always(True)
        with pytest.warns(UserWarning):
            fused(x)
    """
    run_python(program)


@pytest.mark.parametrize("action", ["always", "default"])
def test_single_ops(action):
    def program(x):
        return torch.tensor(x), torch.add(x, 1, out=torch.ones(1)), x[:1].var(0)

    expected = given(program, action)
    with smallops.accelerate():
        assert given(program, action) == expected
        with smallops.thresholds.override(numba=100):
            assert given(program, action) == expected


def test_one_from_a_backward_pass():
    def program(x):
        leaf = x.clone().requires_grad_()
        torch._C._nn._test_warn_in_autograd(leaf).sum().backward()

    with smallops.accelerate():
        found = given(program, "always")
    assert [os.path.basename(file) for _, _, file, _ in found] == ["graph.py"] * 6


def test_one_that_is_an_error_gives_way_to_the_passs_own(capsys):
    leaf = X.clone().requires_grad_()
    with smallops.accelerate(), torch.autograd.set_detect_anomaly(True), warnings.catch_warnings():
        warnings.simplefilter("error")
        loss = (saved := leaf + 1).square().sum()
        saved += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert "Error detected in PowBackward0" in capsys.readouterr().err

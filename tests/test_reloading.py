"""Code that is replaced in place takes effect in fused functions and kernels."""

import contextlib
import importlib
import sys
import textwrap
import types

import numba
import pytest
import torch

import smallops
from tests.fusion.support import recorded, replayed, settle

X = torch.ones(2)


def patch_in_place(old, new):
    """Like IPython, pass over whatever is not a function or a class, but replace it within a class."""
    if isinstance(old, types.FunctionType) and isinstance(new, types.FunctionType):
        old.__code__, old.__defaults__, old.__kwdefaults__ = new.__code__, new.__defaults__, new.__kwdefaults__
    elif isinstance(old, type) and isinstance(new, type):
        for name in [name for name in vars(new) if not name.startswith("__")]:
            if not patch_in_place(getattr(old, name, None), getattr(new, name)):
                setattr(old, name, getattr(new, name))
    else:
        return False
    return True


class Edited:
    """A module whose file changes."""

    def __init__(self, path):
        self._path, self._earlier = path, []

    def write(self, source):
        self._path.write_text("import smallops, torch\n" + textwrap.dedent(source))
        importlib.invalidate_caches()

    def load(self, source):
        self.write(source)
        self.module = importlib.import_module(self._path.stem)
        return self.module

    def autoreload(self, source):
        self.write(source)
        name, namespace = self.module.__name__, vars(self.module)
        self._earlier += [item for item in namespace.items() if getattr(item[1], "__module__", None) == name]
        namespace.clear()
        namespace["__name__"] = name
        importlib.reload(self.module)
        for key, old in self._earlier:
            patch_in_place(old, namespace.get(key))


@pytest.fixture
def edited(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Edited(tmp_path / "being_edited.py")
    del sys.modules["being_edited"]


def gives(function, value, is_fused=True):
    """From the first call on, and in the end by a replay."""
    results = [function(X) for _ in range(3)]
    with replayed() if is_fused else contextlib.nullcontext():
        results.append(function(X))
    return all(each.tolist() == [value] * 2 for each in results)


@pytest.mark.parametrize("decorator", ["fuse", "fuse(strict=True)", "fuse\n@torch.no_grad()", "kernel"])
def test_a_function_that_was_imported_by_name(edited, decorator):
    source, is_fused = f"@smallops.{decorator}\ndef f({{}}):\n    return {{}}".format, decorator != "kernel"
    f = edited.load(source("x", "x + 1")).f
    assert gives(f, 2, is_fused)
    for parameters, result, value in [("x", "x + 2", 3), ("y, by=5", "y * by", 5), ("y, by=6", "y * by", 6)]:
        edited.autoreload(source(parameters, result))
        assert gives(f, value, is_fused)


def test_a_fused_method_of_an_old_object(edited):
    source = """
        class Net(torch.nn.Module):
            @smallops.fuse
            def forward(self, x):
                return x + {}
    """
    net = edited.load(source.format(1)).Net()
    bound = net.forward
    assert gives(net, 2)
    edited.autoreload(source.format(2))
    assert gives(net, 3)
    assert gives(bound, 3)


def test_a_plain_reload_leaves_old_functions_as_they_are(edited):
    source = "@smallops.fuse\ndef f(x):\n    return x + {}".format
    f = edited.load(source(1)).f
    edited.write(source(2))
    assert gives(importlib.reload(edited.module).f, 3)
    assert gives(f, 2)


def test_a_lambda_never_gets_the_code_of_another(edited):
    source = "f = smallops.fuse(lambda x: x + 1)\n"
    f = edited.load(source).f
    edited.autoreload(source + "g = smallops.fuse(lambda x: x + 2)")
    assert gives(f, 2)


def test_a_module_that_is_not_being_imported_gets_no_name(edited):
    module = edited.load("def f(x):\n    return x + 1")
    names = set(vars(module))
    assert gives(smallops.fuse(module.f), 2)
    assert set(vars(module)) == names


@pytest.mark.parametrize("decorator", [smallops.fuse, smallops.kernel])
@pytest.mark.parametrize("target", [lambda f: f, lambda f: f.__wrapped__], ids=["wrapper", "wrapped"])
def test_assigning_code_and_defaults(decorator, target):
    f, is_fused = decorator(lambda x, by=1: x + by), decorator is smallops.fuse
    assert gives(f, 2, is_fused)
    target(f).__defaults__ = (4,)
    assert gives(f, 5, is_fused)
    target(f).__code__ = (lambda x, *, by: x * by).__code__
    target(f).__defaults__ = None
    for by in (7, 8):
        target(f).__kwdefaults__ = {"by": by}
        assert gives(f, by, is_fused)


@pytest.mark.parametrize("decorator", [numba.njit, smallops.kernel])
def test_the_helper_of_a_kernel(decorator):
    helper = decorator(plain := lambda x, by=1: x + by)
    f = smallops.kernel(lambda x: helper(x))
    assert gives(f, 2, is_fused=False)
    plain.__code__ = (lambda x, by: x - by).__code__
    assert gives(f, 0, is_fused=False)
    plain.__defaults__ = (3,)
    assert gives(f, -2, is_fused=False)


def test_a_kernel_within_a_fused_function():
    def writing(x, out, by):
        out[0] += by

    step = smallops.kernel(lambda x, out, by=1: None)
    fused = recorded(lambda x, out: (out + 1, step(x, out), out + 1)[::2], X, out := torch.zeros(1))
    step.__code__, step.__defaults__ = writing.__code__, (10,)
    settle(fused, X, out)
    with replayed():
        assert [each.item() for each in fused(X, out)] == [21, 31]
    assert out._version == 3

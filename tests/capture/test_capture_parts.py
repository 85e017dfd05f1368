"""The parts of capture by themselves, for the guards that no whole program needs."""

import collections
import types

import pytest
import torch
from torch import nn

import smallops
from smallops.capture import training
from smallops.capture.splicing import Splicer
from smallops.dispatch.op import OPS
from smallops.native.runtime import guards as kinds
from smallops.observer import module_calls, objects, table, variables, versions
from smallops.observer.checker import Checker, broken_among
from smallops.observer.guards import Guard
from smallops.observer.locations import Location
from smallops.observer.state import State
from smallops.observer.tape import Tape
from smallops.observer.variables import ValueHistory, Variables

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def _native_mode_has_started():
    smallops.neg(torch.ones(1))


@pytest.fixture
def state():
    tape = Tape()
    return State({}, Variables(0, None, tape), tape)


def pinned(state):
    arithmetic = state.tape.finish()
    return [arithmetic.values[place] for place in arithmetic.outcomes]


def calls_of(monkeypatch, owner, name):
    """Return a list that gains an item at each call of a function."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def test_a_changing_number_that_a_guard_expects_is_pinned(state):
    holder = types.SimpleNamespace(scale=state.tape.input(1, 2.5))
    state.ask(holder, lambda each: each.scale, "holder.scale")
    assert pinned(state) == [2.5]


def test_a_changing_number_that_a_routine_makes_a_tensor_of_is_pinned(state):
    op, (value, gamma) = OPS["rl.td_targets"], map(state.tape.input, (1, 2), (2.5, 0.5))
    splicer = Splicer(types.SimpleNamespace(status=None, tape=state.tape), state)
    splicer._follow_numbers(op, op.reference, (torch.ones(()), value, False), {"gamma": gamma})
    assert pinned(state) == [2.5]


def test_a_setting_that_is_added_to_an_optimizers_group_breaks_a_guard(state):
    training.live_group(state.tape, state, group := state.find({"lr": 0.1}, "group"))
    assert not broken_among(state.guards())
    group["momentum"] = 0.9
    assert broken_among(state.guards())


@pytest.mark.parametrize("owner", [torch.ones(1), torch._C._FunctionBase])
def test_only_a_subclass_of_function_is_a_known_one(owner):
    assert not training.is_known_function(owner)


@pytest.mark.parametrize("kind", [kinds.ENTRY, kinds.KEY])
def test_a_guard_of_an_entry_is_broken_by_a_dict_that_is_too_short(kind):
    whole, emptied = (Guard(kind, each, "key", 0, *[None] * (kind == kinds.ENTRY)) for each in ({"key": None}, {}))
    assert Checker([whole]).first_broken() is None
    assert Checker([whole, emptied]).first_broken() is not None


@pytest.mark.parametrize(("history", "is_wanted"), [(ValueHistory(), True), (None, False)])
def test_there_are_variables_only_where_there_is_a_history(history, is_wanted):
    location = Location(kinds.LOOKUP, {"x": torch.ones(1)}, "x")
    assert Variables(0, history, Tape()).wants(location, location.get(), "x", False) == is_wanted


def test_what_can_be_no_variable_is_not_searched_for_tensors(monkeypatch):
    searches = calls_of(monkeypatch, variables, "_holds_plain_tensors")
    assert not Variables(0, ValueHistory(), Tape()).wants(Location(kinds.LOOKUP, {"x": len}, "x"), len, "x", False)
    assert not searches


def test_an_atom_is_not_followed_nor_its_class_looked_into(monkeypatch):
    looks = calls_of(monkeypatch, objects, "has_only_attributes")
    assert not any(map(table.can_be_followed, (None, 1, "text", torch.float32)))
    assert not looks


def test_the_changes_of_a_programs_dict_are_not_counted():
    assert not versions.count_changes({})


def test_the_changes_of_a_librarys_dict_are_not_counted_once_others_have_all_the_watchers(monkeypatch):
    monkeypatch.setattr(versions, "_watcher", lambda: None)
    assert not versions.count_changes(vars(types))


# The frames of torch's `Module` that need not be observed


CALL, LOOKUP = nn.Module._call_impl.__code__, nn.Module.__getattr__.__code__


def module_with(own=(), **members):
    module = type("Kind", (nn.Linear,), members)(1, 1)
    vars(module).update(own)
    return module


def is_accounted_for(state, code, module, name="weight", is_found=True):
    """Return whether a frame may run unobserved, after one like it for a plain module."""
    known = module_calls.ModuleCalls()
    known.accounts_for(state, code, [state.find(module_with(), "first"), "weight"])
    return known.accounts_for(state, code, [state.find(module, "second") if is_found else module, name])


@pytest.mark.parametrize("code", [CALL, LOOKUP])
@pytest.mark.parametrize("is_found", [False, True])
def test_a_plain_module_is_accounted_for_unless_the_call_made_it(code, is_found, state):
    assert is_accounted_for(state, code, module_with(), is_found=is_found) == is_found


UNUSUAL_CALLS = {
    "a compiled forward": lambda: module_with(forward=torch.tanh),
    "a wrapped forward": lambda: module_with(forward=torch.no_grad()(nn.Linear.forward)),
    "a forward of its own": lambda: module_with({"forward": torch.tanh}),
    "another way to call": lambda: module_with(_call_impl=torch.tanh),
    "a hook": lambda: module_with({"_forward_hooks": {0: print}}),
    "hooks in no mapping": lambda: module_with({"_forward_hooks": []}),
}


@pytest.mark.parametrize("make", UNUSUAL_CALLS.values(), ids=UNUSUAL_CALLS)
def test_a_call_that_may_do_more_than_go_to_forward_is_observed(make, state):
    assert not is_accounted_for(state, CALL, make())


def test_a_call_is_observed_while_all_modules_have_a_hook(state):
    with nn.modules.module.register_module_forward_hook(print):
        assert not is_accounted_for(state, CALL, module_with())


UNUSUAL_LOOKUPS = {
    "a missing name": (module_with, "missing"),
    "a name that is no string": (lambda: module_with({"_parameters": {1: None}}), 1),
    "members in no plain dict": (lambda: module_with({"_parameters": collections.UserDict()}), "weight"),
    "another way to get attributes": (
        lambda: module_with(__getattribute__=lambda self, name: object.__getattribute__(self, name)),
        "weight",
    ),
    "an object without a dict": (object, "weight"),
}


@pytest.mark.parametrize(("make", "name"), UNUSUAL_LOOKUPS.values(), ids=UNUSUAL_LOOKUPS)
def test_a_lookup_that_may_do_more_than_find_a_member_is_observed(make, name, state):
    assert not is_accounted_for(state, LOOKUP, make(), name)

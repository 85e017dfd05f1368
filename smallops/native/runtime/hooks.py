"""What `accelerate` puts in the `vectorcall` field of a Python function that is a hot method of some object."""

from smallops.compiler.primitives import call_address, on_stack, out_of_line
from smallops.compiler.structs import Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.cpython import PyObject, hold, release
from smallops.native.abi.function import place_in_object
from smallops.native.abi.plan import Words
from smallops.native.abi.state import STATE
from smallops.native.runtime.loans import call_untraced
from smallops.native.runtime.signature import is_debugged, read_thread

MAX_NESTING = 48  # of one function's calls, each of which takes C stack


class HookRecord(Struct):
    methods: Object  # a dict of `MethodRecord`s, by the id of their owner
    goes_by_class: int  # whether the owner is the first argument's class, rather than the argument
    was_inlined: int  # whether its calls took no C stack before it was hooked
    nesting: int  # the calls that are under way, in all threads


class MethodRecord(Struct):
    is_wanted: int
    calls: int
    next_review: int  # at this many calls
    replay: Object  # null until it has been called often enough


class Hooks(Struct):
    by_function: Object  # a dict of `HookRecord`s, by the id of their function
    review: Object  # called as (method)
    on_deep_nesting: Object  # called as (hook, method or None)
    not_run: Object  # a replay may return this, to have the call run as written
    innermost: int  # the key of a thread-local variable: the method that is being replayed, recorded or left
    interpreter: int
    get_evaluator: int  # a C function: it gives what runs that interpreter's frames
    usual_evaluator: int


place_in_object(HookRecord)
place_in_object(MethodRecord)
HOOKS = Hooks.singleton()


def intercept(function: Object, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """Count, replay or pass on a call of a hooked function. This is a CPython vectorcall function."""
    hook = hook_of(function)
    method = MethodRecord(0)
    if hook and count & cpython.ARGUMENT_COUNT:
        method = method_for(hook, arguments[0])
    if method and not _may_replay(method):
        method = MethodRecord(0)
    if method or (hook and hook.was_inlined):
        return _call_nested(hook, method, function, arguments, count, keywords)
    return call_address(STATE.usual_vectorcall, function, arguments, count, keywords)


def hook_of(function: Object) -> HookRecord:
    return HookRecord(_find_by_id(HOOKS.by_function, function))


def method_for(hook: HookRecord, instance: Object) -> MethodRecord:
    method = MethodRecord(_find_by_id(hook.methods, PyObject(instance).type if hook.goes_by_class else instance))
    return method if method and method.is_wanted else MethodRecord(0)


def _find_by_id(table: Object, item: Object) -> Object:
    key = cpython.new_int(item)
    found = cpython.find_in_dict(table, key) if key else 0
    cpython.decref(key)
    if not found:
        cpython.clear_error()  # comparing two keys fails at the limit of recursion
    return found


def _may_replay(method: MethodRecord) -> bool:
    """Return whether a call may go to the method's replay. One that the replay itself makes must run as written."""
    if cpython.get_local(HOOKS.innermost) == method.address or read_thread() < 0 or is_debugged():
        return False
    return call_address(HOOKS.get_evaluator, HOOKS.interpreter) == HOOKS.usual_evaluator  # torch.compile has its own


@out_of_line
def _call_nested(
    hook: HookRecord, method: MethodRecord, function: Object, arguments: Pointer[Object], count: int, keywords: Object
) -> Object:
    hold(hook.address)  # the call may end `accelerate`
    cpython.incref(method)
    hook.nesting += 1
    result = 0
    if _keep_count(hook, method):
        if method and method.replay:
            result = _replay(method, function, arguments, count, keywords)
        else:
            result = call_address(STATE.usual_vectorcall, function, arguments, count, keywords)
    hook.nesting -= 1
    cpython.decref(method)
    release(hook.address)
    return result


def _keep_count(hook: HookRecord, method: MethodRecord) -> bool:
    """Call Python back if that is due. Return False if it has raised an error, as a signal's handler may."""
    if hook.nesting > MAX_NESTING:
        thread = cpython.current_thread()
        if thread.max_levels - thread.levels_left > MAX_NESTING:  # or the calls are those of many threads
            return _tell(HOOKS.on_deep_nesting, hook.address, method.address if method else STATE.none, 2)
    if not method:
        return True
    method.calls += 1
    return method.calls < method.next_review or _tell(HOOKS.review, method.address, 0, 1)


@out_of_line
def _tell(callback: Object, first: Object, second: Object, count: int) -> bool:
    arguments = on_stack(Words).items
    arguments[0] = first
    arguments[1] = second
    return call_untraced(callback, arguments, count)


def _replay(method: MethodRecord, function: Object, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    replay = method.replay
    outer = cpython.get_local(HOOKS.innermost)
    if cpython.set_local(HOOKS.innermost, method):
        return call_address(STATE.usual_vectorcall, function, arguments, count, keywords)
    hold(replay)
    result = cpython.vectorcall(replay, arguments, count, keywords)
    cpython.set_local(HOOKS.innermost, outer)
    release(replay)
    if result != HOOKS.not_run:
        return result
    release(result)
    return call_address(STATE.usual_vectorcall, function, arguments, count, keywords)

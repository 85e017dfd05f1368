"""The guards whose removal no test can notice, by reason. Each is a file, and the start of the guard's text."""

_PYTHON, _CAPTURE = "fusion/capture/python/", "fusion/capture/"

EXCUSED = {
    "another guard covers every known case": [
        ("native/runtime/pool.py", "tensor.impl.address != record.impl_address"),
        ("native/runtime/autograd/survey.py", "has_form("),
        ("native/runtime/guards.py", "cpython.dict_next("),
        ("kernels/statistics.py", "DONE if finite else DECLINED"),
        ("ops/attention.py", "fits"),
        (_PYTHON + "calls.py", "function is type"),
        (_PYTHON + "calling.py", "self._tape.settle()"),
        (_PYTHON + "calls.py", "self.tape.pin(holder if"),
        *((_PYTHON + "models.py", f"calls.tape.pin({each} if") for each in ("holder", "receiver")),
        (_CAPTURE + "conversions.py", "_is_data("),
        (_CAPTURE + "windows.py", "any((type(each) is slice"),
        (_PYTHON + "state.py", "self.tape.pin(guard.expected)"),
        (_CAPTURE + "function_mode.py", "torch._C._len_torch_dispatch_stack()"),
        (_CAPTURE + "nodes.py", "self.tape.pin(given[slot])"),
        (_CAPTURE + "outputs.py", "found.requires_grad"),
        (_CAPTURE + "run.py", "recorder.tape.settle()"),
        (_CAPTURE + "splicing.py", "self._tape.pin("),
        (_CAPTURE + "training.py", "state.length(group)"),
        ("fusion/capturing.py", "state.slots.guard_stored(holder, 'is_leaf'"),
        *(("fusion/graph/chains.py", each) for each in ("node.writes", "node.may_raise", "len(node.makes)")),
        ("autograd/describing.py", "edge in self._graph.inputs"),
        *(("autograd/origins.py", each) for each in ("tensor.layout is not", "tensor.is_nested")),
        ("autograd/watching.py", "state.slots.guard_stored(leaf, 'is_leaf'"),
    ],
    "it only saves time": [
        ("native/runtime/paths.py", "turns[index] == frame.wrong_turn"),
        (_PYTHON + "table.py", "kind in objects.PLAIN_ATOMS"),
        (_PYTHON + "updates.py", "_thread._count()"),
        *((_PYTHON + "variables.py", each) for each in ("self._history", "kind in _SIMPLE")),
        (_CAPTURE + "conversions.py", "self._tape.varies(left)"),
    ],
    "only other releases of Python or torch need it": [
        *(("native/runtime/pool.py", each) for each in ("PyObject(record.tensor).type", "tensor.inline_attributes")),
        (_PYTHON + "instructions.py", "function is not super"),
        (_PYTHON + "observer.py", "offset not in known.handlers"),
        *((_PYTHON + "switches.py", each) for each in ("self._state.result_outside(has_no_hooks", "has_no_hooks()")),
        (_PYTHON + "versions.py", ""),
        (_CAPTURE + "run.py", "has_seen_all"),
    ],
    "it checks what torch or smallops is known to do, and no program is known to fail it": [
        ("native/runtime/autograd/survey.py", "owner and (not graph_order.add(owner))"),
        *(("native/runtime/autograd/walk.py", each) for each in ("WALK.key_length", "_put_scalar(", "value != STATE")),
        *(("ops/losses.py", each) for each in ("out.is_dense", "grad_output.rank > 1")),
        ("ops/scattering.py", "values.rank "),
        (_PYTHON + "calls.py", "self.tape.pin(() if function.__name__"),
        (_PYTHON + "observer.py", "known.library"),
        *((_CAPTURE + "training.py", each) for each in ("isinstance(function, type)", "issubclass(function, ")),
        ("fusion/lowering/memory.py", "root.layout.is_addressable"),
        ("fusion/lowering/outputs.py", "(output := self._outputs[position]).is_derived"),
        *(("autograd/describing.py", each) for each in ("isinstance(tracker.root(leaf)", "op is strided_view")),
        ("autograd/recording.py", ""),
    ],
    "only another thread or a finalizer could fail it": [
        ("fusion/lowering/nodes.py", "[each.dtype for each in results]"),
        ("fusion/lowering/prologue.py", "(array := resolved(root.holder)) is None"),
        ("patching/hooks.py", "(function := self.function()) is None"),
    ],
}


def reason_for(file: str, text: str) -> str | None:
    return next((why for why, each in EXCUSED.items() if any(file == a and text.startswith(b) for a, b in each)), None)

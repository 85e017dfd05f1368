"""The native step that calls a user's `kernel`."""

from typing import Any, cast

import numpy as np
import torch

from smallops.compiler.structs import joined
from smallops.dispatch.jit_calls import JitCall
from smallops.dispatch.program import FRAME, Held, ProgramBuilder
from smallops.dispatch.values import Buffer
from smallops.graph.ir import Layout, Node, Symbol, View
from smallops.graph.lowering.arithmetic import NumberLowering
from smallops.graph.lowering.memory import Memory
from smallops.native.abi import jit
from smallops.native.abi.plan import NumberForms
from smallops.native.abi.probe import DTYPES
from smallops.native.runtime.jit import steps

_KINDS = {torch.Tensor: jit.ARRAY, float: jit.FLOAT, int: jit.INTEGER, bool: jit.BOOLEAN}


def call_kernel(builder: ProgramBuilder, memory: Memory, numbers: NumberLowering, node: Node, hands_back: bool) -> None:
    call = cast(JitCall, node.op)
    operands = []

    def shell(layout: Layout, slot: int, offset: int) -> object:
        array = np.broadcast_to(np.zeros((), DTYPES[layout.dtype]), layout.shape)
        strides = [stride * layout.dtype.itemsize for stride in layout.strides]
        operands.append(jit.JitOperand.pack(shell=id(array), slot=slot, offset=offset, strides=strides))
        return array

    def given(value: object) -> object:
        if type(value) is View:
            return shell(value.layout, *memory.address_of(value))
        if type(value) is Symbol:  # Numba takes a 0-dim array for a number
            is_whole = isinstance(value.example, int | np.integer)
            dtype, form = (torch.int64, "integer") if is_whole else (torch.float64, "double")
            slot, offset = numbers.forms_of(value)
            return shell(Layout(dtype, (), ()), slot, offset + NumberForms.fields[form].offset)
        return tuple(map(given, value)) if isinstance(value, tuple | list) else value

    def result(kind: type, view: View) -> list[int]:
        slot, offset = memory.address_of(view)
        dtype, sizes, _ = view.layout
        return jit.JitResult.pack(kind=_KINDS[kind], slot=slot, offset=offset, itemsize=dtype.itemsize, sizes=sizes)

    *args, key = node.args
    arguments = given(args)
    structure: Any = call.structure
    kinds = structure[-1] if type(structure) is tuple else [structure] * len(node.makes)
    words = jit.JitStep.pack(
        generators=call.generators,
        hands_back=hands_back,
        returns_tuple=type(structure) is tuple,
        operand_count=len(operands),
        operands=joined(operands),
        result_count=len(kinds),
        results=joined(map(result, kinds, (root.whole for root in node.makes))),
    )
    at = Buffer(*key.layout, *memory.address_of(key)) if type(key) is View else builder.constant(0.0, torch.float64)
    builder.run(steps.call_kernel, FRAME, words, Held(call.entry_point), Held(arguments), at)

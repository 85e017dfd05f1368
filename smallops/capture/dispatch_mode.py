"""The mode through which a recording sees, below autograd, every op that computes, the backward pass included."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from smallops.capture import masks
from smallops.capture.decompositions import decomposition_of
from smallops.capture.lstm import Lstms
from smallops.capture.node_builder import NodeBuilder, without_values
from smallops.capture.training import AutogradWatcher
from smallops.dispatch.checking import set_version
from smallops.dispatch.modes import QuietDispatchMode
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.dispatch.op import NumberUse
from smallops.dispatch.trees import Args, Kwargs, leaves, mapped, tensors_in
from smallops.dispatch.values import is_plain
from smallops.graph.arithmetic import is_equal
from smallops.graph.ir import Layout, Node, Root, assert_true, expect
from smallops.graph.kernel_choice import NO_KERNEL, KernelCall
from smallops.graph.templates import flat_call
from smallops.native.signals import Interruptions
from smallops.observer.libraries import is_ours, library_path, recorded_frames
from smallops.observer.mode_stacks import DISPATCH_MODES
from smallops.observer.status import Outlook
from smallops.observer.switches import Switches
from smallops.observer.tape import plain_number
from smallops.observer.tracing import call_muted
from smallops.observer.warner import Warner
from smallops.ops import aten
from smallops.ops.functions import FUNCTIONS
from smallops.torch_internals import (
    DisableTorchFunction,
    DispatchKey,
    OpOverload,
    TensorBase,
    by_dispatch_key,
    cpp_function_of,
    has_kernel_for_dispatch_key,
    is_dispatch_key_excluded,
    overload_name_of,
    schema_of,
    set_dispatch_key_excluded,
    version_of,
)

RANDOM_FILLS = ("normal_", "uniform_")  # they have no kernel when given numbers, but those may still be symbolic
_ONLY_FORM = {"is_same_size", "sym_size", "sym_stride", "sym_numel", "is_contiguous", "is_pinned"}
_VIEWS = {"view", "t", "transpose", "permute", "expand", "select", "slice", "squeeze", "unsqueeze", "detach", "alias"}
_VIEWS |= {"split", "split_with_sizes", "unbind"}
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_TRACKING = DispatchKey.ADInplaceOrView


class _Traits:
    """What an op's schema and tags say. Asking torch again at each op would be slow."""

    def __init__(self, func: OpOverload) -> None:
        self.name = func.overloadpacket.__name__
        schema = schema_of(func)
        tags = func.tags
        is_aten = func.namespace == "aten"
        self.is_composite = is_aten and has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd")
        self.reads_values = torch.Tag.data_dependent_output in tags
        self.shape_depends_on_values = torch.Tag.dynamic_output_shape in tags and not self.is_composite
        self.draws = torch.Tag.nondeterministic_seeded in tags and "attention_for_cpu" not in self.name  # no dropout
        op = aten.op_for(func) if is_aten else None
        fills = (op and op.numbers is NumberUse.NOT_IN_GRADIENT) or self.name in RANDOM_FILLS
        self.takes_numbers = torch.Tag.pointwise in tags or fills
        self.is_uninitialised = bool(op and op.uninitialised) or self.name.endswith("empty_strided")
        self.only_views = (func.is_view or torch.Tag.inplace_view in tags) and self.name not in ("resize_", "set_")
        self.gives_a_view = func.is_view and self.name in _VIEWS and overload_name_of(func) != "dtype"
        aliased = ((index, each) for index, each in enumerate(schema.arguments) if each.alias_info)
        self.written = [(index, each.name) for index, each in aliased if each.alias_info.is_write]
        # Its writes reach the version counters, and its views their bases, only through the ops that it calls.
        is_untracked = not has_kernel_for_dispatch_key(func.name(), _TRACKING.name)
        self.skips_version_bump = is_untracked and schema.is_mutable
        self.skips_view_tracking = is_untracked and not schema.is_mutable


_traits = functools.cache(_Traits)


class DispatchMode(QuietDispatchMode):
    """Makes each ATen op of one recorded call, and adds its node.

    Attributes:
        operand_for: A function that replaces each operand before an op gets it, or None.
    """

    def __init__(
        self,
        nodes: NodeBuilder,
        autograd: AutogradWatcher,
        lstms: Lstms,
        switches: Switches,
        interruptions: Interruptions,
        warner: Warner,
    ) -> None:
        super().__init__()
        self._nodes = nodes
        self._status = nodes.status
        self._tape = nodes.tape
        self._tracker = nodes.tracker
        self._sizes = nodes.sizes
        self._autograd = autograd
        self._lstms = lstms
        self._switches = switches
        self._interruptions = interruptions
        self._warner = warner
        self._validity_flags: set[Root] = set()
        self.operand_for: Callable[[object], object] | None = None
        self.within_function = False
        self.is_transformed = False  # whether its ops come from a transform, whose formulas are those under a mode
        self.numbers: list[Any] = []  # the symbolic numbers that the current torch function was given
        self.matches: list[Any] = []  # those of them that were recognised among its ops' operands
        self.operands: list[object] | None = None  # collects its ops' operands, unless None

    def aside_for(self, function: str) -> contextlib.AbstractContextManager[None]:
        """Return a block that takes this mode away for a call that comes after an obstacle.

        While further obstacles are being listed it stays, except for the functions that go otherwise under a mode.
        """
        is_needed = not self._status.is_surveying or function in ("backward", "grad", "quantile", "nanquantile")
        return DISPATCH_MODES.without(self) if is_needed else contextlib.nullcontext()

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        operands = args, kwargs or {}
        if self.operands is not None:
            self.operands += leaves(operands)
        return call_muted(self._call, func, *mapped(self.operand_for, operands) if self.operand_for else operands)

    def _call(self, func: OpOverload, args: Args, kwargs: Kwargs) -> object:
        self._interruptions.raise_if_interrupted()
        with DisableTorchFunction():
            if not self.is_transformed and (replacement := self._autograd.replacement_for(func, args)):
                return self._call_in_mode(replacement, *args)
            return self._autograd.noting(self._make, func, args, kwargs)

    def _make(self, func: OpOverload, args: Args, kwargs: Kwargs) -> object:
        run: Callable[[], object] | None = None
        if not self._status.obstacle:
            with self._status.attempt:
                run = self._prepare(func, args, kwargs)
        else:
            self._status.survey(_check_op, func, args, self._status.is_asked)
        with self._status.noting_errors:
            result = self._by_torch(func, args, kwargs) if run is None else run()
        traits = _traits(func)
        if traits.skips_version_bump and (traits.name.endswith("_") or "out" in kwargs):  # a mode loses it
            counted = [each for each in _written(func, args, kwargs) if not each.is_inference()]
            torch.autograd.graph.increment_version(counted)
        return result

    def _by_torch(self, func: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Have torch make an op. From torch 2.16 on, its warnings come here, and not at the program's own call."""
        return self._warner.listened_to(cpp_function_of(func) if type(func) is OpOverload else func)(*args, **kwargs)

    def _prepare(self, func: OpOverload, args: Any, kwargs: Kwargs) -> Callable[[], object] | None:
        """Return how to make and record an op, or None if there is nothing to record. Change nothing yet."""
        traits = _traits(func)
        name = traits.name
        if func.namespace == "profiler":
            return None
        counted = _check_op(func, args, self._status.is_asked)
        if traits.is_composite:
            return functools.partial(self._composite, func, args, kwargs)
        if name in _ONLY_FORM:
            return None
        if name == "lift_fresh":
            return self._constant(args[0])
        if traits.reads_values:
            return self._read(func, args, kwargs)
        if name.startswith("_foreach_") and (single := _single_op(func, args)):
            return lambda: self._call_in_mode(_one_by_one, single, name.endswith("_"), args, kwargs)
        if traits.gives_a_view:
            return functools.partial(self._view, func, args, kwargs)
        tensors = tensors_in((args, kwargs))
        if name in ("mul_", "add_") and len(tensors) == 2 and _interleave(*tensors):  # as a GRU's gates do
            return lambda: self._call_in_mode(lambda: func(args[0], args[1].clone(), **kwargs))
        if replacement := self._lstms.replacement_for(func, args):
            return lambda: self._call_in_mode(replacement, *args)
        if counted:
            self._sizes.tie()
            return lambda: self._decomposed(func, counted, args, kwargs, tensors)
        if (parts := decomposition_of(func, tensors)) and not _is_training_batch_norm(name, args):
            return lambda: self._decomposed(func, parts, args, kwargs, tensors)
        return self._prepare_node(func, args, kwargs, tensors)

    def _composite(self, func: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Make an op that torch defines by others. In inference mode it comes here whole, as `reshape` does."""
        was_excluded = is_dispatch_key_excluded(_TRACKING)
        if torch.is_inference_mode_enabled() and _traits(func).skips_view_tracking:
            set_dispatch_key_excluded(_TRACKING, False)  # a mode excludes it
        try:
            return self._call_in_mode(by_dispatch_key(func), _COMPOSITE, *args, **kwargs)
        finally:
            set_dispatch_key_excluded(_TRACKING, was_excluded)

    def _view(self, func: OpOverload, args: Any, kwargs: Kwargs) -> object:
        """Make a view op, which needs no node. Nearly half of all ops are views, so they take this shortcut."""
        result = func(*args, **kwargs)
        with self._status.attempt:
            self._nodes.note_views(args[0], result if type(result) is list else [result])
            if self._sizes.is_on:
                self._sizes.note(func, args, kwargs, result)
        return result

    def _call_in_mode(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
        DISPATCH_MODES.push(self)
        try:
            return function(*args, **kwargs)
        finally:
            DISPATCH_MODES.remove(self)

    def _decomposed(
        self, func: OpOverload, parts: Callable[..., object], args: Args, kwargs: Kwargs, tensors: list[Tensor]
    ) -> object:
        expected = self._by_torch(func, args, kwargs)
        count = len(self._nodes.listed)
        result = self._call_in_mode(parts, *args, **kwargs)
        if self._status.obstacle:
            return expected
        if _layouts(result) == _layouts(expected):
            return result
        if not any(each.op is expect for each in self._nodes.listed[count:]):  # a branch on a count must stay
            del self._nodes.listed[count:]
        return self._prepare_node(func, args, kwargs, tensors)()

    def _prepare_node(
        self, func: OpOverload, args: Args, kwargs: Kwargs, tensors: list[Tensor]
    ) -> Callable[[], object]:
        traits = _traits(func)
        if self._status.is_trial and traits.only_views and not func.is_view and self._tracker.is_input(tensors[0]):
            reason = f"`{traits.name}` changes the shape of a tensor that it did not make"
            raise UnrecordableError(Code.TENSOR_METADATA, reason)
        is_free = traits.only_views or traits.is_uninitialised
        written = [] if traits.only_views else _written(func, args, kwargs)
        if _is_training_batch_norm(traits.name, args):  # its schema omits the writes to the running statistics
            written += tensors_in(args[3:5])
        marked, named = (args, kwargs) if is_free else self._with_symbolic_numbers(func, args, kwargs)
        reason = NO_KERNEL if is_free else ""  # neither does any arithmetic, so no kernel is looked for
        make_node, call = self._nodes.prepare(traits.name, func, marked, named, written, traits.draws, reason)
        if is_free:
            make_node = functools.partial(make_node, may_raise=False)
        layouts = _layouts(written) if written else []

        def run() -> object:
            result = self._run_natively(call, written) if call else self._by_torch(func, args, kwargs)
            with self._status.attempt:
                if written and (_layouts(written) != layouts or traits.name == "set_"):
                    raise UnrecordableError(Code.TENSOR_METADATA, f"`{traits.name}` resizes a tensor")
                node = self._nodes.finish(make_node, result, tensors)
                is_added = node.makes or written or (result is None and not traits.only_views)
                has_no_values = traits.is_uninitialised or (
                    not self._sizes.is_on and masks.is_on_nothing(func, node, kwargs)
                )
                if is_added and has_no_values and all(_needs_only_memory(each.layout) for each in node.makes):
                    forms = without_values(node.args, node.operands)
                    node = replace(
                        node, args=forms, only_allocates=True, left_to_torch="", draws=False, may_raise=False
                    )
                if self._sizes.is_on:
                    self._sizes.note(func, args, kwargs, result, node if is_added else None)
                if is_added:
                    self._add(node, traits, result)
            return result

        return run

    def _run_natively(self, call: KernelCall, written: list[Tensor]) -> object:
        versions = list(map(version_of, written))
        with self._nodes.unwatched:
            result = call.run()
        for tensor, version in zip(written, versions, strict=True):  # the layers above this mode count the write
            set_version(tensor, version)
        return written[0] if len(written) == 1 else result

    def _add(self, node: Node, traits: _Traits, result: Any) -> None:
        self._nodes.add(node)
        if node.only_allocates and traits.is_uninitialised and self._switches.fills_new_memory():
            self._call_in_mode(torch.ops.aten.fill_.Scalar, result, _deterministic_filling(result.dtype))
        if traits.name == "_is_all_true" or (traits.name == "all" and _is_validating()):
            self._validity_flags.update(node.makes)

    def _with_symbolic_numbers(self, func: OpOverload, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Put the symbolic numbers back where their values arrived as operands."""
        if not self.numbers or not _traits(func).takes_numbers:
            return args, kwargs
        parameters = schema_of(func).arguments
        kinds = {key: str(each.type) for index, each in enumerate(parameters) for key in (index, each.name)}

        def restored(key: int | str, value: object) -> object:
            if type(value) in (int, float) and any(word in kinds[key] for word in ("Tensor", "number", "float")):
                for number in self.numbers:
                    if is_equal(plain_number(number), value):
                        self.matches.append(number)
                        return number if type(number) is type(value) else self._tape.compute(type(value), number)
            return value

        return tuple(restored(*each) for each in enumerate(args)), {key: restored(key, kwargs[key]) for key in kwargs}

    def _constant(self, tensor: Tensor) -> Callable[[], Tensor]:
        if not self.within_function:
            reason = "it makes a tensor with a legacy constructor, or of an array in a way that it cannot see"
            raise UnrecordableError(Code.RAW_VALUES, reason)
        self._tracker.add_constant(kept := tensor.clone())
        return lambda: self._call_in_mode(kept.clone)

    def _read(self, func: OpOverload, args: Any, kwargs: Kwargs) -> Callable[[], object]:
        """Record a read of a tensor's value: as an assertion if it validates, else as a branch or a pinned number."""
        name = _traits(func).name
        if name != "_local_scalar_dense" or args[0].dtype is not torch.bool:
            op, operands = flat_call(func, args, kwargs, torch.is_tensor)
            value = self._nodes.read(name, TensorBase.item if name == "_local_scalar_dense" else op, *operands)
            return functools.partial(self._tape.pinned, value)
        view = self._nodes.windows.view(args[0])
        outcome = args[0].item()
        if view.root not in self._validity_flags:
            node = functools.partial(Node, "branch", expect, (view, outcome))
        else:
            if not outcome:
                self._status.give_up(Obstacle(Code.ERROR, "a value is not valid"), Outlook.PASSING)
            node = functools.partial(Node, "assert", assert_true, (view,), may_raise=True)
        self._nodes.add(self._nodes.finish(node, None, []))
        return lambda: outcome


def _check_op(func: OpOverload, args: Any, is_asked: bool) -> Callable[..., object] | None:
    """Raise unless an op can be recorded. If a mask decides its shape, return the function that reads the counts."""
    if func.namespace not in ("aten", "profiler"):
        raise UnrecordableError(Code.UNKNOWN_OP, f"it calls {func}")
    traits = _traits(func)
    if not traits.shape_depends_on_values or (traits.name == "index" and not masks.has_mask(args[1])):
        return None
    # Each count of a mask takes a recording, which is too costly for `accelerate` to risk.
    if not (is_asked and (counted := masks.with_counts(func, args))):
        raise UnrecordableError(Code.DYNAMIC_SHAPE, f"the shape that `{traits.name}` gives depends on values")
    return counted


def _layouts(value: object) -> list[object]:
    """Return the forms of tensors, less the strides that mean nothing."""

    def form(tensor: Tensor) -> Layout:
        strides = (stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return Layout(tensor.dtype, tuple(tensor.shape), tuple(strides))

    return [form(each) if isinstance(each, Tensor) else each for each in leaves(value)]


def _is_validating() -> bool:
    """Return whether a distribution is checking its arguments. Constraints and older torch use a plain `all`."""
    paths = [library_path(frame.f_code.co_filename) for frame in recorded_frames() if not is_ours(frame.f_code)]
    callers = (path for path in paths if path != "torch/distributions/constraints.py")
    return next(callers, "") == "torch/distributions/distribution.py"


def _deterministic_filling(dtype: torch.dtype) -> float:
    return math.nan if dtype.is_floating_point else True if dtype is torch.bool else torch.iinfo(dtype).max


def _needs_only_memory(layout: Layout) -> bool:
    return layout.is_addressable and (layout.is_compact or not layout.extent)


def _interleave(a: Tensor, b: Tensor) -> bool:
    """Return whether two matrices are separate columns of one. The entry would take them to overlap."""
    if not (is_plain(a) and is_plain(b) and a.dim() == 2 and Layout.of(a) == Layout.of(b) and a.stride(1) == 1):
        return False
    gap = abs(a.data_ptr() - b.data_ptr()) // a.itemsize
    return len(a) > 1 and a.shape[1] <= gap <= a.stride(0) - a.shape[1]


def _is_training_batch_norm(name: str, args: Any) -> bool:
    return name == "native_batch_norm" and args[5]


def _written(func: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Return the tensors that an op writes, according to its schema."""
    return tensors_in([args[index] if index < len(args) else kwargs.get(key) for index, key in _traits(func).written])


def _single_op(func: OpOverload, args: Args) -> object:
    """Return the op that a `_foreach_` op makes for each tensor, if it takes the same arguments."""
    name = func.overloadpacket.__name__.removeprefix("_foreach_")
    if name == "norm":
        return lambda tensor, order=2, dtype=None: torch.linalg.vector_norm(tensor, order, dtype=dtype)
    if len({len(each) for each in args if isinstance(each, list | tuple)}) != 1 or not args[0]:
        return None  # torch has an error for that
    if name.startswith("addc") and overload_name_of(func) == "Tensor":  # its numbers are a tensor's elements
        return None
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    return getattr(Tensor, name, None) if name in FUNCTIONS and name not in ("max", "pow") else None


def _one_by_one(single: Callable[..., Tensor], in_place: bool, args: Any, kwargs: Kwargs) -> object:
    """Do a `_foreach_` op as torch does on the CPU."""
    results = []
    for index in range(len(args[0])):
        operands = [each[index] if isinstance(each, list | tuple) else each for each in args]
        scaled = len(operands) == 4  # addcmul and addcdiv take their number by keyword
        results.append(single(*operands[:3], **kwargs, **({"value": operands[3]} if scaled else {})))
    return None if in_place else results

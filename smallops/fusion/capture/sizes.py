"""What a run's calls of torch say about other sizes."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch._ops import OpOverload

from smallops.dispatch.op import Op
from smallops.dispatch.trees import Args, Kwargs, leaves, mapped, tensors_in
from smallops.fusion.capture.numbers import KINDS, Tape
from smallops.fusion.capture.python.facts import Fact, Facts
from smallops.fusion.graph.ir import Form, Layout, Node, Symbol, View
from smallops.ops import OPS

# The functions that are known to make, in both directions, ops whose numbers are sizes or follow them in a line.
_REGULAR = {name.rpartition(".")[2].strip("_") for op in OPS.values() for name in (op.name, *op.methods)}
_OTHERS = """
    size dim ndimension numel nelement len hash is_floating_point is_complex view view_as
    unflatten squeeze unsqueeze expand expand_as t transpose swapaxes permute movedim select narrow
    split unbind detach cpu type_as asarray numpy requires_grad broadcast_tensors repeat flip pad concat
    concatenate hstack vstack tril triu diag_embed einsum baddbmm rdiv rtruediv new_zeros new_ones new_full new_empty
    rand randn rand_like randn_like normal uniform bernoulli dropout relu6 hardtanh mish selu logsigmoid log_sigmoid
    log2 lgamma normalize l1_loss nll_loss cross_entropy kl_div binary_cross_entropy binary_cross_entropy_with_logits
    scaled_dot_product_attention multi_head_attention_forward rms_norm is_all_true is_any_true gru_cell lstm_cell
    rnn_tanh_cell rnn_relu_cell backward grad take_along_dim
"""
# These are so only as to the batch.
_BY_BATCH = {f"{name}{rank}d" for name in ("conv", "max_pool", "avg_pool", "adaptive_avg_pool") for rank in (1, 2)}
_BY_BATCH |= {"batch_norm", "group_norm"}
_REGULAR = (_REGULAR | set(_OTHERS.split())) - {"convolution", "max_pool2d_with_indices", *_BY_BATCH}
# They round, or choose between a view and a copy, and the ops that they make do not show that.
_DECIDING = {"chunk", "reshape", "flatten", "contiguous", "is_contiguous"}
_SIZES = {"shape", "size", "numel", "nelement", "__len__"}


def note_function(facts: Facts, function: Callable[..., object], name: str, args: Args, kwargs: Kwargs) -> None:
    given = leaves((args, kwargs))
    shapes = [each.shape for each in tensors_in(given)]
    is_attribute = getattr(function, "__name__", "") in ("__get__", "__set__")
    if name in _SIZES and facts.is_consuming:
        facts.fixed(shapes)
    elif name in _DECIDING:
        note_view(facts, function, Layout.of(tensors_in(given)[0]), *facts.tape.plain((args[1:], kwargs)))
    elif name in ("__getitem__", "__setitem__"):  # torch makes no op for a slice that takes all
        key = tuple(_basic(facts.tape, each) for each in (args[1] if type(args[1]) is tuple else [args[1]]))
        note_view(facts, operator.getitem, Layout.of(tensors_in(given)[0]), (key,), {})
    elif name in _BY_BATCH:
        facts.fixed([each[1:] for each in shapes], given)
    elif not (is_attribute or name.strip("_") in _REGULAR):
        facts.fixed(shapes, given)


def note_view(facts: Facts, op: Callable[..., object], source: Layout | None, args: Args, kwargs: Kwargs) -> None:
    """A view is no node, so nothing else would check it at another size."""
    facts.listed.append(Fact(_viewed, (op, source, tuple(args), kwargs)))


def facts_of(nodes: Iterable[Node]) -> Iterator[Fact]:
    """torch has to accept each node's operands at another size, and to give the layouts that the graph then has."""

    def form(leaf: Any) -> object:
        if isinstance(leaf, View | Form):
            return leaf.layout
        return cast(Any, type(leaf.example))(1) if type(leaf) is Symbol and type(leaf.example) in KINDS else leaf

    for node in nodes:
        if isinstance(node.op, OpOverload | Op) and not node.draws and node.gives is None:
            yield Fact(_made, (node.op, *mapped(form, (node.args, node.kwargs))))


def _made(op: OpOverload | Op, args: Args, kwargs: Kwargs) -> list[Layout]:
    def dummy(value: Any) -> Any:
        if type(value) is Layout:
            memory = torch.full((value.extent,), int(value.dtype.is_floating_point), dtype=value.dtype, device="cpu")
            return memory.as_strided(value.shape, value.strides)
        return list(map(dummy, value)) if type(value) in (list, tuple) else value

    function = op.reference if isinstance(op, Op) else op
    result = function(*map(dummy, args), **{name: dummy(each) for name, each in kwargs.items()})
    return list(map(Layout.of, tensors_in(result)))


def _viewed(op: Callable[..., object], layout: Layout, args: Args, kwargs: Kwargs) -> list[object]:
    """Return the layout of each view, with its offset as the stride of one more dimension, and whether it is one."""

    def described(each: Any) -> object:
        form = Layout(each.dtype, (1, *each.shape), (each.storage_offset(), *each.stride()))
        return form, each.untyped_storage()._cdata == source.untyped_storage()._cdata

    results = leaves(op(source := layout.new_tensor(), *args, **kwargs))
    return [described(each) if isinstance(each, torch.Tensor) else each for each in results]


def _basic(tape: Tape, index: object) -> object:
    if tape.is_symbolic(index):
        return 0
    return tape.plain(index) if index is None or index is ... or type(index) in (int, slice) else slice(None)

"""The fused node that a replay gives its results, and how it expands into torch's own nodes."""

import array
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from smallops.autograd import cpp, under_way
from smallops.autograd.cpp import Node
from smallops.autograd.history import Region
from smallops.autograd.many_sizes import ManySizeSegment
from smallops.autograd.rebuilding import Kept, rebuild
from smallops.autograd.segments import Segment
from smallops.autograd.wiring import Gradients, Wiring, call_node
from smallops.compiler.structs import joined, keep_forever
from smallops.dispatch import checking, decisions
from smallops.dispatch.decisions import Decision
from smallops.dispatch.freezing import is_frozen
from smallops.dispatch.function import unseen_by_dynamo, untraced
from smallops.dispatch.sizes import Domain, Table
from smallops.graph.lowering.prologue import binding
from smallops.native import startup
from smallops.native.abi import raw
from smallops.native.abi.autograd import FACTS, PyFunction
from smallops.native.abi.autograd_probe import FunctionBase
from smallops.native.abi.search import offset_of
from smallops.native.runtime.autograd.fused_node import Credit, PackedRegion
from smallops.torch_internals import (
    NODE_CLASS,
    execution_engine,
    is_dispatch_key_excluded,
    parse_dispatch_key,
    set_dispatch_key_excluded,
)

# Making torch's nodes after the fact takes about as long as this many replays save.
_PRICE = 16
_FIRST_CREDIT = 16 * _PRICE
_MAX_CREDIT = 4096 * _PRICE

_BY_TORCH = Decision("torch", "more than a plain backward pass is asked of it, or its gradient has no plan")

_HAS_NAMES = hasattr(Tensor, "rename")
_identities = itertools.count()
_saved_tensors = FunctionBase.saved_tensors.__get__

ACCOUNTS: "set[weakref.ref[NodeCredit]]" = set()  # while this is empty, no fused node exists


class NodeCredit:
    """Counts whether the fused nodes of one recording save time. `on_loss` is called when they no longer do.

    Attributes:
        engine: The `Engine` for passes through those nodes outside `accelerate`. Its plans go with the recording.
    """

    def __init__(self, name: str, on_loss: Callable[[], None]) -> None:
        self.name = f"{name}.backward"
        self.on_loss = on_loss
        self._memory = raw.Word(_FIRST_CREDIT)
        self.credit = Credit(raw.address_of(self._memory))
        self.engine: Any = None
        ACCOUNTS.add(weakref.ref(self, ACCOUNTS.discard))

    def restart(self) -> None:
        self.credit.balance = _FIRST_CREDIT

    def charge(self) -> None:
        """Count a fused node that has had to make torch's nodes."""
        decisions.record(self.name, _BY_TORCH)
        self.credit.balance = min(self.credit.balance, _MAX_CREDIT) - _PRICE
        if self.credit.balance < 0 and not is_frozen():  # a frozen one could not be planned, or recorded again
            self.on_loss()


class FusedRegion(bytes):
    """The bytes of a `PackedRegion`, with what Python needs to know of the region at one size."""

    template: Region  # the region as recorded, which may have `Size`s
    size: int  # the value of the recording's changing size, or zero if it has none
    account: NodeCredit
    results: tuple[Tensor, ...]  # tensors with the forms of the head's results
    many_sizes: ManySizeSegment | None  # the plans that all sizes share, if the size changes
    _segment: Segment | None = None

    @functools.cached_property
    def description(self) -> Region:
        """The region at this size, without `Size`s."""
        return self.template.at_size(self.size) if self.size else self.template

    def pull_back(self, node: Node, args: Sequence[Any]) -> tuple[Gradients | None, str]:
        """Return a fused node's gradients, or None if no plan can give them, and the reason for a profile."""
        if many_sizes := self.many_sizes:
            replay = many_sizes.replay_at(self.size)
            if (results := replay(*args)) is None and not self._segment:
                many_sizes.advance(self.size, Wiring.of_fused(node, self.template), [node], args)
                results = replay(*args)
            if results is not None:
                return results, many_sizes.reason
            if many_sizes.has_given_up:  # a plan for each size would cost more than the replays save
                self.account.on_loss()
        segment = self._segment = self._segment or Segment(Wiring.of_fused(node, self.template))
        return segment.replay_or_plan([node], args), segment.reason

    def held_among(self, gradients: Gradients) -> list[Tensor | None]:
        """Return those of its gradients that another of torch's nodes would still hold. See `aliasing`."""
        aliases = (alias for plans in (self.many_sizes, self._segment) if plans for alias in plans.aliases)
        return [gradients[each.index - len(self.results)] for each in aliases if each.is_held]


class RegionsBySize(dict[int, FusedRegion]):
    """One region of a recording, at each size at which it has been replayed. Without a `domain`, the size is zero."""

    def __init__(self, template: Region, kept_count: int, account: NodeCredit, domain: Domain | None) -> None:
        self._template = template
        self._account = account
        tables: dict[int, Table] = {}
        if domain:
            template.with_sizes(lambda size: tables.setdefault(hash(size), size.table))
        self._many_sizes = ManySizeSegment(domain.values, list(tables.values())) if domain else None
        self._fields = {
            "identity": next(_identities),
            "is_sound": template.is_sound,
            "calls_python": template.calls_python,
            "sequence_offset": template.nodes[0].sequence_offset,
            "node_count": len(template.nodes),
            "credit": account.credit.address,
            "edge_count": template.edge_count,
            "kept_count": kept_count,
            "operand_count": len(template.kept),
        }

    def __missing__(self, size: int) -> FusedRegion:
        forms = self._template._replace(nodes=()).at_size(size) if size else self._template
        with torch.inference_mode(False):
            results = tuple(each._replace(strides=(0,) * len(each.shape)).new_tensor() for each in forms.results)
        kept = joined(binding(root.layout) for root in forms.kept)
        words = PackedRegion.pack(**self._fields, size=size, results=id(results), forms=kept)
        region = FusedRegion(array.array("q", words))
        region.template = self._template
        region.size = size
        region.account = self._account
        region.results = results
        region.many_sizes = self._many_sizes
        return self.setdefault(size, region)


class Identity(torch.autograd.Function):
    """Makes a `FusedBackward` that passes its gradients on. The last argument has tensors like its results."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in args[-1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return *gradients, None


def _forwarded(name: str) -> Any:
    return property(lambda node: getattr(node.head(), name))


class FusedBackward(getattr(Identity, NODE_CLASS)):  # type: ignore[misc]
    """Stands for a region of torch's nodes, and runs their backward pass as a plan.

    If anything else is asked of it, it *expands*: it makes those nodes, and from then on only passes its gradients to
    the first. The program's tensors and hooks stay with this node.
    """

    __slots__ = ("account", "region")
    region: FusedRegion  # until it has expanded
    account: NodeCredit  # from then on

    @property
    def is_fused(self) -> bool:
        return hasattr(self, "region")

    @unseen_by_dynamo
    def apply(self, *gradients: Tensor | None) -> Gradients:
        if not self.is_fused:
            return *gradients, None
        results = untraced(self.pull_back, gradients, _saved_tensors(self)[: len(self.region.template.kept)])
        if held := untraced(self.region.held_among, results):
            execution_engine.queue_callback(held.clear)  # so no leaf takes one without a copy
        return *results, None

    def pull_back(self, gradients: Gradients, kept: Sequence[Tensor]) -> Gradients:
        """Return the gradient for each edge."""
        region = self.region
        args = (*gradients, *kept)
        results, reason = (None, "") if torch.is_grad_enabled() else _with_names(region.pull_back, self, args)
        if results is None:
            region.account.charge()
            return self._by_torch(gradients)
        if decisions.tallies:
            decisions.record(region.account.name, Decision("numba", reason))
        if startup.mode().checks:
            checking.compare_gradients(region.account.name, results, functools.partial(self._by_torch, gradients))
        return results

    def torch_nodes(self, kept: Sequence[Kept] | None) -> tuple[Wiring, list[Node]]:
        description = self.region.description
        nodes = rebuild(description, self, kept)
        return Wiring.of_region(description, nodes), nodes

    def kept_tensors(self) -> list[Kept] | None:
        if PyFunction(id(self)).is_freed:
            return None
        return [Kept(cpp.tensor_in(each), each.version, each.was_leaf) for each in cpp.all_saved_variables(self)]  # type: ignore[arg-type]

    def _by_torch(self, gradients: Gradients) -> Gradients:
        """Call torch's nodes when it is too late to expand. That needs a new thread: in this pass they skip work."""
        makes_graph = torch.is_grad_enabled()

        def pull_back() -> Gradients:
            wiring, nodes = self.torch_nodes(self.kept_tensors())
            with torch.set_grad_enabled(makes_graph):
                return wiring.pull_back(nodes, gradients, call_node)

        return cpp.in_clean_thread(pull_back)

    # Anything that looks beyond this node expands it, and sees torch's head node.

    def head(self) -> Node:
        expand([self])
        return cpp.edges_of(self)[0][0]

    next_functions = _forwarded("next_functions")
    register_hook = _forwarded("register_hook")
    saved_tensors: Any = ()  # the kept tensors are hidden from the program
    _raw_saved_tensors: Any = ()

    def __call__(self, *gradients: Tensor | None) -> Any:
        return self.head()(*gradients)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("_saved_", "_raw_saved_")):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self.head(), name)

    def __dir__(self) -> list[str]:
        return dir(self.head())


setattr(Identity, NODE_CLASS, FusedBackward)


def expand(nodes: Iterable[FusedBackward]) -> None:
    """Put torch's own nodes behind some fused nodes."""

    def new_forwarder(node: FusedBackward) -> Tensor:
        region = node.region
        rebuilt = rebuild(region.description, node, node.kept_tensors())
        results = [cpp.with_history(each, (rebuilt[0], index)) for index, each in enumerate(region.results)]
        return Identity.apply(*results, results)[0]

    with under_way.LOCK:
        if not (nodes := [each for each in nodes if each.is_fused]):
            return
        under_way.wait_until_unused(nodes)
        forwarders = cpp.in_clean_thread(lambda: list(map(new_forwarder, nodes)))
        for node, forwarder in zip(nodes, forwarders, strict=True):
            cpp.swap_nodes(node, forwarder.grad_fn)
            node.account = node.region.account  # this keeps `ACCOUNTS` from emptying, so the gate still looks
            del node.region
    for node in nodes:
        node.account.charge()


@functools.cache
def register_class() -> None:
    """Tell native code the class of fused nodes, and the offset of their `region`."""
    blank = FusedBackward()
    blank.region = marker = FusedRegion()
    offset = offset_of("a fused node's region", id(marker), id(blank), FusedBackward.__basicsize__)
    PyFunction.place(region=offset)
    FACTS.fused_class = keep_forever(FusedBackward)


def _with_names(function: Callable[..., Any], *args: object) -> Any:
    """Call a function with named tensors on. torch turns them off in a node, which the entry takes for a mode."""
    if not _HAS_NAMES:
        return function(*args)
    key = parse_dispatch_key("Named")
    was_excluded = is_dispatch_key_excluded(key)
    set_dispatch_key_excluded(key, False)
    try:
        return function(*args)
    finally:
        set_dispatch_key_excluded(key, was_excluded)

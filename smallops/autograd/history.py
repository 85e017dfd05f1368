"""What a recording knows of the autograd graph that its call leaves behind. All of it is plain data.

A tensor is given as its *position* among `History.tensors`. If the recording follows a size, there are `Size`s in it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from smallops.dispatch.sizes import Size
from smallops.dispatch.trees import Args, Kwargs, mapped
from smallops.graph.ir import Form, Layout, Output, Root, View

OUTSIDE = -1
HIDDEN_LEAF = -2
NOWHERE = -3


class Link(NamedTuple):
    """An edge within a region.

    Attributes:
        node: A place among the region's nodes. With `OUTSIDE`, `input_nr` is a place among the fused node's edges.
            `HIDDEN_LEAF` is a leaf that the call made, and that the program cannot reach. `NOWHERE` is the history
            of a view that was made without grad, of a tensor that needs it: autograd gives it a null edge.
    """

    node: int
    input_nr: int = 0


@dataclass(frozen=True)
class StandIn:
    """An operand of which only the form and the history matter. `part` is that of an `origins.Operand`."""

    layout: Layout
    link: Link | None
    part: tuple[object, ...] = ()


class Saved(NamedTuple):
    """A tensor that one of torch's nodes saved.

    Attributes:
        view: Its place in one of the `Region.kept`, or None if the call went on to write to it.
        is_itself: Whether it is that very tensor, which has a history of its own.
        is_result: Whether the node saved it as a result of its op. Without a `link`, its history is then that op's.
        base: The place among the kept bases of the one that it keeps alive, as a view.
    """

    view: View | None
    link: Link | None = None
    is_itself: bool = False
    is_result: bool = False
    base: int | None = None


class Recipe(NamedTuple):
    """How to make one of torch's nodes: by calling its op with a `StandIn` for each tensor.

    Attributes:
        kind: The node's class.
        results: What the op returns, with a `Form` for each tensor.
        links: The node's edges.
        rank: Its sequence number, counted from the start of the call.
        saved: For each of its slots, what belongs there, or None if the op itself puts that there.
        is_freed: Whether a backward pass within the call has freed those.
    """

    kind: type
    op: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    results: object
    links: tuple[Link | None, ...]
    rank: int
    saved: tuple[Saved | None, ...] = ()
    is_freed: bool = False


class Region(NamedTuple):
    """Those of torch's nodes that one fused node stands for. Only the first, the *head*, has edges from elsewhere.

    Attributes:
        nodes: In the order in which torch would run them. Any after the first `length` are reached only by way of
            saved tensors, and so only in a gradient of a gradient.
        results: The forms of the head's results.
        kept: The forms of the tensors that the fused node keeps for the backward pass. It keeps their bases after them.
    """

    nodes: tuple[Recipe, ...]
    length: int
    edge_count: int
    results: tuple[Layout, ...]
    kept: tuple[Root, ...]

    @property
    def is_sound(self) -> bool:
        """Whether a backward pass could go through it without an error."""
        nodes = self.nodes[: self.length]
        return not any(node.is_freed or any(each and not each.view for each in node.saved) for node in nodes)

    def with_sizes(self, convert: Callable[[Size], object]) -> "Region":
        """Return it with something else in the place of each `Size`."""
        roots: dict[Root, Root] = {}

        def converted(leaf: Any) -> object:
            if type(leaf) is Root and leaf not in roots:
                roots[leaf] = Root(mapped(converted, leaf.layout))
            if type(leaf) is View:
                return View(*mapped(converted, (leaf.root, leaf.layout, leaf.start)))
            if type(leaf) in (StandIn, Form):
                return replace(leaf, layout=mapped(converted, leaf.layout))
            return roots[leaf] if type(leaf) is Root else convert(leaf) if type(leaf) is Size else leaf

        return mapped(converted, self)

    def at_size(self, size: int) -> "Region":
        return self.with_sizes(lambda each: each.at(size))


class StepResult(NamedTuple):
    """One of the results of an earlier step."""

    step: int
    output_nr: int


class FusedStep(NamedTuple):
    """Makes a fused node.

    Attributes:
        edges: Each is a position, a `StepResult`, or None for the hidden leaves.
        kept: Pairs of a position and one of the ways in `native.runtime.autograd.fused_node`.
        results: Pairs of a position and an output number.
    """

    region: Region
    edges: tuple[int | StepResult | None, ...]
    kept: tuple[tuple[int, int], ...]
    results: tuple[tuple[int, int], ...]


class ViewStep(NamedTuple):
    """Has torch make a view that the program gets, or one that leads to such. Only then can it be written to as one.

    Attributes:
        recipe: Its first operand is the `source`, which is a position or a `StepResult`.
        results: Pairs of a position and an output number.
    """

    recipe: Recipe
    source: int | StepResult
    results: tuple[tuple[int, int], ...]


class History(NamedTuple):
    """How a replay gives its results their place in autograd's graph.

    Attributes:
        steps: Those nearest the inputs come first.
        rank_end: How many sequence numbers the call's nodes take.
        new_leaves: The positions of the inputs that the call itself makes need grad.
    """

    tensors: tuple[Output, ...]
    steps: tuple[FusedStep | ViewStep, ...]
    rank_end: int
    new_leaves: tuple[int, ...]

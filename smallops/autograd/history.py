"""What a recording knows of the autograd graph that its call leaves behind. All of it is plain data.

A tensor is given as its *position* in `History.tensors`. If the recording has a changing size, there are `Size`s in it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from smallops.autograd.functions import Context
from smallops.dispatch.sizes import Size
from smallops.dispatch.trees import Args, Kwargs, mapped
from smallops.graph.ir import Form, Layout, Output, Root, View

# The special values of `Link.node`.
OUTSIDE = -1  # the link leaves the region, and its `input_nr` is an index among the fused node's edges
HIDDEN_LEAF = -2  # a leaf that the call made, and that the program cannot reach
NOWHERE = -3  # the null edge of a view that was made without grad, of a tensor that needs grad


class Link(NamedTuple):
    """An edge from one of a region's nodes."""

    node: int  # an index in `Region.nodes`, or one of the values above
    input_nr: int = 0


@dataclass(frozen=True)
class StandIn:
    """A tensor operand of which only the form and the history matter."""

    layout: Layout
    link: Link | None
    part: tuple[object, ...] = ()  # see `origins.Operand.part`


class Saved(NamedTuple):
    """A tensor that one of torch's nodes saved."""

    view: View | None  # where it lies in `Region.kept`, or None if the call went on to write to it
    link: Link | None = None
    is_itself: bool = False  # whether the kept tensor is that very tensor, with its own history
    is_result: bool = False  # whether it is a result of the node's op, which is then its history if it has no `link`
    base: int | None = None  # for a view, the index among the kept bases of the one that it keeps alive


class Recipe(NamedTuple):
    """How to make one of torch's nodes again: by calling its op with a `StandIn` for each tensor."""

    kind: type  # the node's class
    op: Callable[..., Any]  # for the node of a program's `Function`, its `Context`
    args: Args
    kwargs: Kwargs
    results: object  # what the op returns, with a `Form` for each tensor
    links: tuple[Link | None, ...]  # the node's edges
    sequence_offset: int  # its sequence number, counted from the start of the call
    saved: tuple[Saved | None, ...] = ()  # one for each `SavedVariable`; None where the op saves the right thing itself
    is_freed: bool = False  # whether a backward pass within the call has freed its saved tensors


class Region(NamedTuple):
    """The nodes of torch's that one fused node stands for. Only the first, the *head*, has edges from elsewhere.

    Attributes:
        nodes: Their recipes, in the order in which torch would run them.
        length: How many of them a backward pass runs. Only saved tensors lead to the rest, in a second derivative.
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
        """Whether all the saved tensors are intact, so that a backward pass raises no error."""
        nodes = self.nodes[: self.length]
        return not any(node.is_freed or any(each and not each.view for each in node.saved) for node in nodes)

    @property
    def calls_python(self) -> bool:
        """Whether a backward pass comes to one of the program's `Function`s."""
        return any(type(node.op) is Context for node in self.nodes[: self.length])

    def with_sizes(self, convert: Callable[[Size], object]) -> "Region":
        """Return a copy in which each `Size` has been converted."""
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


class StageResult(NamedTuple):
    """One of the results of an earlier stage."""

    stage: int
    output_nr: int


class FusedStage(NamedTuple):
    """A stage of a `History` that makes a fused node."""

    region: Region
    edges: tuple[int | StageResult | None, ...]  # an integer is a position, and None stands for the hidden leaves
    kept: tuple[tuple[int, int], ...]  # pairs of a position and a way to keep it, such as `fused_node.ALIAS`
    results: tuple[tuple[int, int], ...]  # pairs of a position and an output number


class ViewStage(NamedTuple):
    """A stage in which torch makes a view that the program gets, or that leads to one, so that writes to it work."""

    recipe: Recipe
    source: int | StageResult  # the op's first operand; an integer is a position
    results: tuple[tuple[int, int], ...]  # pairs of a position and an output number


class History(NamedTuple):
    """How a replay attaches its results to autograd's graph."""

    tensors: tuple[Output, ...]
    stages: tuple[FusedStage | ViewStage, ...]  # those nearest the inputs come first
    sequence_count: int  # how many sequence numbers the call's nodes take
    new_leaves: tuple[int, ...]  # the positions of the inputs on which the call turns `requires_grad` on

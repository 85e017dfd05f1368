"""The fused functions that `accelerate` makes. They never warn, and replay only what is safe and will gain."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import cast

import torch

from smallops.capture.arguments import Arguments
from smallops.dispatch.function import NativeFunction
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.fusion.dispatcher import FusedDispatcher
from smallops.fusion.outcomes import Captured
from smallops.fusion.policy import Policy
from smallops.graph.ir import Input
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.observer.objects import ATOMS, has_only_attributes

_MIN_OPS_WITH_GRAD = 3  # for fewer, making the autograd node takes longer than they do
_MAX_LEFT_TO_TORCH = 1 << 14  # elements; beside such an op, overhead does not count
_MAX_MISSES_TO_GENERALIZE = 2048
_OPTIONS = (*ATOMS, torch.Size)


class UnaskedFunction(NativeFunction):
    """A fused function with only a weak reference to its original, which may refer to a module that is to die."""

    __smallops__: "UnaskedDispatcher"

    def __init__(self, function: Callable[..., object], name: str) -> None:
        super().__init__(UnaskedDispatcher(self, function, name))

    _reference = property(lambda self: self.__smallops__.reference, lambda *_: None)


class UnaskedDispatcher(FusedDispatcher):
    def __init__(self, function: NativeFunction, reference: Callable[..., object], name: str) -> None:
        self._policy = _Cautious()
        super().__init__(function, name, reference, self._policy)

    @property
    def reference(self) -> Callable[..., object]:
        return cast(Callable[..., object], self._function())

    @reference.setter
    def reference(self, function: Callable[..., object]) -> None:
        self._function = weakref.ref(function)

    @property
    def obstacle(self) -> Obstacle | None:
        """The latest reason for which a call runs as written."""
        return self._policy.latest

    @property
    def is_waiting(self) -> bool:
        """Whether its obstacle may pass: it lacks only allowance, or the runs that give one plan for many sizes."""
        budget, obstacle = self.budget, self.obstacle
        has_changing_sizes = obstacle and obstacle.code is Code.KEEPS_CHANGING and budget.has_met_several_sizes
        may_share = has_changing_sizes and budget.may_generalize and budget.account.misses < _MAX_MISSES_TO_GENERALIZE
        return bool(budget.is_saving_up or may_share)

    def restart(self) -> None:
        super().restart()
        self._policy.latest = None

    @property
    def replays(self) -> bool:
        return any(plan.route != "torch" for plan in self.store.plans)


class _Cautious(Policy):
    """The policy of `accelerate`: it declines more than `fuse` does, and keeps its latest obstacle for a profile."""

    is_asked = False
    is_strict = False

    def __init__(self) -> None:
        self.latest: Obstacle | None = None

    def vet_arguments(self, arguments: Arguments) -> Obstacle | None:
        for slot, each in arguments.others.items():
            kind = type(each)
            if slot > FIRST_ARGUMENT and not (issubclass(kind, _OPTIONS) or has_only_attributes(kind)):
                return Obstacle(Code.NO_GAIN, f"it is given a {kind.__name__}")
        return None

    def vet(self, captured: Captured) -> None:
        graph = captured.graph
        if graph.gradients or any(isinstance(root, Input) for node in graph.nodes for root in node.writes):
            raise UnrecordableError(
                Code.SIDE_EFFECT, "it writes to a tensor that it did not make, or assigns a gradient"
            )
        after_a_draw = itertools.dropwhile(lambda node: not node.draws, graph.nodes)
        if any(node.tells_python for node in after_a_draw):  # another thread's draw could keep it from being taken back
            raise UnrecordableError(Code.SIDE_EFFECT, "it draws random numbers, and then reads a tensor's value")
        in_torch = [node for node in graph.nodes if node.left_to_torch]
        sizes = (root.layout.extent for node in in_torch for root in (*node.reads, *node.makes))
        if 2 * len(in_torch) >= len(graph.nodes) or max(sizes, default=0) > _MAX_LEFT_TO_TORCH:
            raise UnrecordableError(Code.NO_GAIN, "its work is large, or mostly has no kernels")
        if captured.plan_inputs.history and len(graph.nodes) < _MIN_OPS_WITH_GRAD:
            raise UnrecordableError(Code.NO_GAIN, "its results need grad, and it makes too few ops to gain")

    def complain(self, first: Obstacle, others: Sequence[Obstacle] = (), when: str = "") -> None:
        self.latest = first

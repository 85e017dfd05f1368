"""A fused function that nobody asked for. It never warns, and replays only what is plainly safe and will gain."""

from collections.abc import Callable, Sequence

import torch

from smallops.dispatch.function import Handle, NativeFunction
from smallops.dispatch.packing import Plan, pack
from smallops.fusion.budget import Run
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.errors import Obstacle, UnrecordableError
from smallops.fusion.capture.python.objects import ATOMS
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.capture.run import Captured
from smallops.fusion.complaints import Complaints
from smallops.fusion.dispatcher import FusedDispatcher
from smallops.fusion.graph.ir import Input
from smallops.fusion.recording import draft_of
from smallops.native.abi.plan import FIRST_ARGUMENT

_MIN_OPS_WITH_GRAD = 3  # for fewer, making the autograd node takes longer than they do
_MAX_LEFT_TO_TORCH = 1 << 14  # elements; beside such an op, overhead does not count
_OPTIONS = (*ATOMS, torch.Size)


class UnaskedFunction(NativeFunction):
    """Its recordings keep no argument but the first, which for a method is its object."""

    __smallops__: "UnaskedDispatcher"

    def __init__(self, function: Callable[..., object], name: str) -> None:
        super().__init__(UnaskedDispatcher(self, function, name))


class UnaskedDispatcher(FusedDispatcher):
    """Declines more than `fuse` does, and says nothing.

    Attributes:
        obstacle: The latest reason for which a call runs as written.
    """

    is_asked = False

    def __init__(self, function: NativeFunction, reference: Callable[..., object], name: str) -> None:
        super().__init__(function, reference, strict=False)
        self.name = name
        self._complaints = self._silence = _Silence()

    @property
    def obstacle(self) -> Obstacle | None:
        return self._silence.latest

    @property
    def replays(self) -> bool:
        return any(plan.route != "torch" for plan in self.store.plans)

    def vet(self, captured: Captured) -> None:
        graph = captured.graph
        if graph.gradients or any(isinstance(root, Input) for node in graph.nodes for root in node.writes):
            raise UnrecordableError("it writes to a tensor that it did not make, or assigns a gradient")
        if graph.branches and any(node.draws for node in graph.nodes):
            raise UnrecordableError("it both draws random numbers and reads a tensor's value")
        in_torch = [node for node in graph.nodes if node.left_to_torch]
        sizes = (root.layout.extent for node in in_torch for root in (*node.reads, *node.makes))
        if 2 * len(in_torch) >= len(graph.nodes) or max(sizes, default=0) > _MAX_LEFT_TO_TORCH:
            raise UnrecordableError("its work is large, or mostly has no kernels")
        if captured.needs_grad and len(graph.nodes) < _MIN_OPS_WITH_GRAD:
            raise UnrecordableError("its results need grad, and it makes too few ops to gain")

    def record(self, recorder: Recorder, arguments: Arguments, is_trial: bool) -> object:
        others = [
            each for slot, each in arguments.others.items() if slot > FIRST_ARGUMENT and not isinstance(each, _OPTIONS)
        ]
        if others and not arguments.obstacle:  # a guard would keep it alive
            arguments.obstacle = f"it is given a {type(others[0]).__name__}"
        return super().record(recorder, arguments, is_trial)

    def _record(self, arguments: Arguments, caller: Handle) -> object:
        try:
            return super()._record(arguments, caller)
        except Exception:  # which may happen at every call
            self.budget.pay(Run(tuple(arguments.signature), confirms=False, is_promising=False, sets_up=False))
            self._silence.make(Obstacle("it raises an error"))
            raise
        finally:
            self._let_go()

    def _let_go(self) -> None:
        """Hold no object that the module has replaced, nor any that only a refusal has read."""

        def is_current(plan: Plan) -> bool:
            draft = draft_of(plan)
            return not draft or all(isinstance(each.expected, _OPTIONS) for each in draft.guards.broken())

        store = self.store
        store.candidates[:] = filter(is_current, store.candidates)
        store.plans[:] = [
            pack(None, plan.signature, "torch", plan.reason) if plan.route == "torch" else plan
            for plan in filter(is_current, store.plans)
        ]


class _Silence(Complaints):
    def __init__(self) -> None:
        self.latest: Obstacle | None = None

    def make(self, first: Obstacle, others: Sequence[Obstacle] = (), when: str = "") -> None:
        self.latest = first

"""Where each root is while a plan runs."""

import bisect
import copy
import math

from smallops.compiler.structs import round_up
from smallops.dispatch.program import Address, Made, NewTensor, ProgramBuilder
from smallops.dispatch.sizes import greatest
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.graph.ir import Constant, Graph, Output, Root, View
from smallops.graph.references import Reference
from smallops.native.abi import plan as native
from smallops.native.abi import raw
from smallops.native.runtime import steps


class Arena:
    """Hands out ranges of scratch memory, the lowest that fits first."""

    def __init__(self, start: int = 0) -> None:
        self.size = start
        self._gaps = [(start, math.inf)]  # the start and end of each free range, in order
        self._ends: dict[int, int] = {}  # of the ranges that are taken

    def take(self, size: int) -> int:
        size = round_up(max(greatest(size), 1), native.CACHE_LINE)
        index = next(at for at, (start, end) in enumerate(self._gaps) if end - start >= size)
        start, end = self._gaps[index]
        self._gaps[index : index + 1] = [(start + size, end)] * (start + size < end)
        self._ends[start] = start + size
        self.size = max(self.size, start + size)
        return start

    def give_back(self, start: int) -> None:
        end: float = self._ends.pop(start)
        index = bisect.bisect(self._gaps, (start, end))
        if self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            start = self._gaps.pop(index := index - 1)[0]
        self._gaps.insert(index, (start, end))

    def reserve_up_to(self, end: int) -> None:
        """Take the range from the present `size` to `end`, and never give it back."""
        start = self._gaps[-1][0]
        self._gaps[-1:] = [*[(start, self.size)] * (start < self.size), (end, math.inf)]
        self.size = end


class Memory:
    """Gives each root its memory. An intermediate gets scratch memory, unless torch or the caller needs a tensor.

    Attributes:
        homes: The address of each live root. In the scratch slot it is raw memory, and in any other a tensor.
        held: The slots of the program's objects that the plan needs besides its inputs.
    """

    def __init__(self, builder: ProgramBuilder, graph: Graph) -> None:
        self._builder = builder
        self.scratch = Arena()
        # `replay.bind` fills the slots that follow the arguments, in order.
        for _ in graph.variables:
            builder.new_slot()
        self.homes: dict[Root, Address] = {root: Address(root.argument or builder.new_slot()) for root in graph.inputs}
        self.held: dict[Reference, Made] = {}
        self._constants: dict[Root, Address] = {}
        self._overwritten: set[Root] = set()

    def for_subroutine(self, homes: dict[Root, Address]) -> "Memory":
        """Return the memory of a subroutine. Its scratch lies beyond all that has been used so far."""
        inner = copy.copy(self)
        inner.scratch = Arena(self.scratch.size)
        inner.homes = dict(homes)
        return inner

    def slot_of(self, reference: Reference) -> Made:
        if reference not in self.held:
            self.held[reference] = Made(self._builder.new_slot(unused=True))
        return self.held[reference]

    def allocate(self, root: Root, as_tensor: bool, outputs: list[Output], over: Root | None) -> None:
        """Give a root a new tensor or scratch memory. It may reuse that of `over`, which is about to be released."""
        if as_tensor:
            version = outputs[0].version if outputs else 0
            is_pooled = not any(each.needs_grad for each in outputs)
            new = NewTensor(Buffer(*root.layout, native.ZERO_SLOT), version, is_pooled=is_pooled)
            self.homes[root] = Address(self._builder.make(steps.new_tensor, new).slot)
        elif over:
            self.homes[root] = self.homes[over]
            self._overwritten.add(over)
        else:
            self.homes[root] = Address(native.SCRATCH_SLOT, self.scratch.take(root.layout.nbytes))

    def is_scratch(self, root: Root) -> bool:
        return self.homes[root].slot == native.SCRATCH_SLOT

    def release(self, root: Root) -> None:
        slot, offset = self.homes.pop(root)
        if slot != native.SCRATCH_SLOT:
            self._builder.drop(Made(slot))
        elif root in self._overwritten:
            self._overwritten.remove(root)
        else:
            self.scratch.give_back(offset)

    def address_of(self, view: View) -> Address:
        root = view.root
        if not root.layout.is_addressable:  # its slot has the tensor, but not the address of its data
            raise UnsupportedError("a kernel would use a tensor that only torch can")
        if isinstance(root, Constant) and root not in self._constants:
            self._constants[root] = self._builder.keep(raw.read_bytes(root.tensor.data_ptr(), root.layout.nbytes))
        slot, offset = self._constants.get(root) or self.homes[root]
        return Address(slot, offset + view.start * view.dtype.itemsize)

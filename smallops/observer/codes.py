"""What the observer works out once for each code object."""

import functools
from types import CodeType, FrameType
from typing import Any

from torch.overrides import handle_torch_function

from smallops.observer import bytecode, mode_stacks, objects
from smallops.observer.atomic_updates import updates_in
from smallops.observer.bytecode import Instruction
from smallops.observer.call_instructions import Handler
from smallops.observer.frames import Slots
from smallops.observer.instructions import handler_of
from smallops.observer.libraries import is_ours, library_path, trust_in


class KnownCode:
    """The analysis of one code object. It keeps the code alive, so that the code's id stays unique."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.trust = trust_in(code)
        self.library = library_path(code.co_filename) or ""
        self.parameters = code.co_varnames[: bytecode.parameter_count(code)]
        self.leads_to_a_mode = is_ours(code) or code is handle_torch_function.__code__
        self.inner = [id(each) for each in code.co_consts if isinstance(each, CodeType)]
        self.may_know_of_modes = mode_stacks.may_know(code)
        self.cells = [index for index, name in enumerate(bytecode.variable_names(code)) if name in code.co_cellvars]

    @functools.cached_property
    def handlers(self) -> dict[int, tuple[Handler, Instruction]]:
        listed = bytecode.instructions(self.code).items()
        # Until `RETURN_GENERATOR` has moved a generator's frame, its slots lie elsewhere.
        start = next((offset for offset, each in listed if each.name == "RETURN_GENERATOR"), -1)
        return {offset: (handler, each) for offset, each in listed if offset > start and (handler := handler_of(each))}

    @functools.cached_property
    def updates(self) -> dict[int, int]:
        """The offset of each update's last write, by the offset of its read. See `atomic_updates`."""
        return {} if self.library else dict(updates_in(bytecode.instructions(self.code).items()))

    def arguments(self, slots: Slots) -> list[object]:
        values = enumerate(slots.read(0, len(self.parameters)))
        return [objects.contents_of(value) if index in self.cells else value for index, value in values]


@functools.lru_cache(maxsize=4096)
def analyse(code: CodeType, _: int) -> KnownCode:
    """Return the analysis of some code. Equal code may come from two files, so the caller passes its id too."""
    return KnownCode(code)


def arguments_of(frame: FrameType) -> list[Any]:
    """Return what a running function's parameters hold. `f_locals` would make a copy that keeps its variables alive."""
    return analyse(frame.f_code, id(frame.f_code)).arguments(Slots(frame))

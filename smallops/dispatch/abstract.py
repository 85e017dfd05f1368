"""Abstract evaluation: asks torch what a call returns, or whether it is an error, by making it on dummy tensors.

That keeps torch's rules for promotion, broadcasting and strides from being written a second time.
The dummies hold one harmless value, so errors that depend on values are left to the plan's checks.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from smallops.dispatch.sizes import recorded
from smallops.dispatch.values import Buffer, GeneratorArgument, NumberArgument, UnsupportedError, ndarray
from smallops.dispatch.warned import Overheard, listening
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.torch_internals import version_of


class _Thread(threading.local):
    def __init__(self) -> None:
        self.default_dtypes: set[torch.dtype] = set()  # seen during evaluations; any thread can change it


THREAD = _Thread()


class AbstractEvaluation:
    """One call of a torch function on dummies. It raises `UnsupportedError` if that call fails or warns.

    Args:
        fill: The value of numbers and of the elements of tensors other than masks. 1 suits a divisor, and 0 an index.
        smaller: Layouts to use in place of those of large tensors that are only indexed.
        zeros: The slots of the arguments that are 0 whatever `fill` is.
        invertible: Whether matrices get 2 on their diagonals.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        fill: int = 1,
        smaller: Mapping[Buffer, Buffer] | None = None,
        zeros: Collection[int] = (),
        invertible: bool = False,
    ) -> None:
        self._fill = fill
        self._smaller = smaller or {}
        self._zeros = zeros
        self._invertible = invertible
        self._tensors: dict[Buffer, tuple[torch.Tensor, int]] = {}  # with their versions before the call
        THREAD.default_dtypes.add(torch.get_default_dtype())
        heard: list[Overheard] = []
        evaluate = listening(function, heard.append)

        def run() -> Any:
            return evaluate(*map(self._dummy, args), **{name: self._dummy(value) for name, value in kwargs.items()})

        try:
            self.result = run()
            if first := heard.copy():
                run()
        except Exception as error:
            raise_if_from_a_signal(error)
            raise UnsupportedError(f"torch raises {type(error).__name__} for such arguments") from error
        finally:
            THREAD.default_dtypes.add(torch.get_default_dtype())
        for each in first:
            if heard.count(each) == 1:  # torch gives it once in a process, so the call itself will not
                each.give()
        if len(heard) > len(first):
            raise UnsupportedError("torch warns of such arguments")
        if self.result is NotImplemented:
            raise UnsupportedError("torch has no such operator for such arguments")

    def returned(self, argument: Buffer) -> bool:
        return argument in self._tensors and self.result is self._tensors[argument][0]

    def version_bumps(self, argument: Buffer) -> int:
        if isinstance(argument, ndarray):
            return 0
        tensor, before = self._tensors[argument]
        given = self._smaller.get(argument, argument)
        if (tensor.shape, tensor.stride()) != recorded((given.shape, given.strides)):
            raise UnsupportedError("torch changes the layout of the tensor that is written")
        return 0 if argument.inference else version_of(tensor) - before

    def _dummy(self, value: object) -> Any:
        if isinstance(value, NumberArgument):
            return value.kind(self._fill and value.slot not in self._zeros)
        if isinstance(value, tuple | list):
            return type(value)(map(self._dummy, value))
        if isinstance(value, slice):
            return slice(*self._dummy([value.start, value.stop, value.step]))
        if isinstance(value, GeneratorArgument):
            return torch.Generator()
        if isinstance(value, ndarray):
            return self._tensor(self._smaller.get(value, value)).numpy()
        if isinstance(value, Buffer):
            tensor = self._tensor(self._smaller.get(value, value))
            self._tensors[value] = tensor, 0 if value.inference else version_of(tensor)
            return tensor
        return recorded(value)

    def _tensor(self, buffer: Buffer) -> torch.Tensor:
        same_mode = buffer.inference == torch.is_inference_mode_enabled()
        with contextlib.nullcontext() if same_mode else torch.inference_mode(buffer.inference):
            tensor = torch.empty_strided(*recorded((buffer.shape, buffer.strides)), dtype=buffer.dtype, device="cpu")
            value = (self._fill or buffer.dtype == torch.bool) and buffer.slot not in self._zeros
            tensor.fill_(value)
            if self._invertible and buffer.rank > 1 and buffer.dtype.is_floating_point:
                tensor.diagonal(0, -2, -1).fill_(2)
            return tensor.requires_grad_() if buffer.requires_grad else tensor

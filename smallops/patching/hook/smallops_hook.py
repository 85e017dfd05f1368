"""Turns `accelerate` on once a program has imported torch.

Until then it imports nothing, so that a process which never uses torch stays as it was.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGES = ("torch", "smallops")  # smallops imports torch, and cannot be used until its own import has ended


def await_torch(*flags: str) -> None:
    """Turn `accelerate` on as soon as torch is imported. The flags are those of `smallops run`."""
    finder = _Finder(flags)
    sys.meta_path.insert(0, finder)
    finder.start_if_ready()


class _Finder:
    """An import finder that finds nothing itself, but notices when torch or smallops has been imported."""

    def __init__(self, flags: tuple[str, ...]) -> None:
        self._flags = flags
        self._waiting = {"torch": True}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _PACKAGES or self not in (finders := sys.meta_path):
            return None
        later = (each for each in finders[finders.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec and spec.loader:
            self._watch(spec.loader, name)
        return spec

    def _watch(self, loader: "Any", name: str) -> None:
        original = loader.exec_module

        def exec_module(module: "Any") -> None:
            if module.__name__ != name:  # a loader may serve many
                return original(module)
            vars(loader).pop("exec_module", None)
            module.__spec__._initializing = True  # as it already is, unless the module is lazy
            try:
                original(module)
            finally:
                module.__spec__._initializing = False  # or the thread of smallops' probe would wait for this one
            if type(module).__name__ == "_LazyModule":  # which has a lock of its own
                module.__class__ = type(sys)
            return self.start_if_ready()

        loader.exec_module = exec_module

    def start_if_ready(self) -> None:
        specs = (getattr(sys.modules.get(name), "__spec__", None) for name in _PACKAGES)
        if "torch._C" not in sys.modules or any(getattr(spec, "_initializing", False) for spec in specs):
            return
        if self._waiting.pop("torch", False):  # `pop` is atomic, so only one thread goes on
            sys.meta_path = [each for each in sys.meta_path if each is not self]  # others may be reading the list
            _start(self._flags)


def _start(flags: tuple[str, ...]) -> None:
    from importlib.util import find_spec

    if not ((spec := find_spec("smallops")) and spec.origin):  # this Python lacks it
        return
    import smallops

    smallops.accelerate(record="--no-record" not in flags)
    if "--profile" in flags:
        from smallops.profiling import sampler

        sampler.start()


if __name__ == "smallops child":
    await_torch(*globals()["FLAGS"])

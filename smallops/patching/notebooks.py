"""`%load_ext smallops`, which turns `accelerate` on in IPython until `%unload_ext smallops`."""

import contextlib

from smallops.patching.switch import accelerate

_loaded = contextlib.ExitStack()


def load_ipython_extension(_: object) -> None:
    _loaded.enter_context(accelerate())


def unload_ipython_extension(_: object) -> None:
    _loaded.close()

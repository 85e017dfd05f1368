"""Every Python under `smallops run` imports this as it starts, however old it is. The folder is on `PYTHONPATH`."""

import os
import sys

if sys.version_info >= (3, 11):  # noqa: UP036
    __import__("smallops_hook").await_torch(*os.environ.get("SMALLOPS_RUN_FLAGS", "").split())
    del sys.modules["smallops_hook"]
sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]

# The user's own takes its place. If there is none, `site` expects the error.
__import__(sys.modules.pop("sitecustomize").__name__)

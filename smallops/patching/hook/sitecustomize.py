"""Installs the import hook in each Python under `smallops run`. Even an old Python must be able to run this file."""

import os
import sys

if sys.version_info >= (3, 11):  # noqa: UP036
    __import__("smallops_hook").await_torch(*os.environ.get("SMALLOPS_RUN_FLAGS", "").split())
    del sys.modules["smallops_hook"]
sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]

# Import the user's own `sitecustomize` instead. If there is none, `site` expects the ImportError.
__import__(sys.modules.pop("sitecustomize").__name__)

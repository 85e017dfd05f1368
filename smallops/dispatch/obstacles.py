"""Why a call of a fused function runs as written: a code that stays the same, and a sentence that may change."""

import enum
from types import CodeType
from typing import NamedTuple

SourceLine = tuple[str, int]  # a file and a line


class Code(enum.StrEnum):
    """A kind of obstacle. The manual lists them, and programs may test for them."""

    # With tensors
    DYNAMIC_SHAPE = "dynamic-shape"
    RAW_VALUES = "raw-values"
    UNKNOWN_OP = "unknown-op"
    UNUSUAL_TENSOR = "unusual-tensor"
    TENSOR_METADATA = "tensor-metadata"
    TENSOR_ATTRIBUTE = "tensor-attribute"
    NUMPY = "numpy"
    GENERATOR = "generator"
    MODE = "mode"

    # With autograd
    OUTER_GRAPH = "outer-graph"
    GRADIENT = "gradient"
    HOOK = "hook"

    # With Python
    COMPILED_CALL = "compiled-call"
    HIDDEN_STATE = "hidden-state"
    STATE_CHANGE = "state-change"
    KEEPS_ALIVE = "keeps-alive"
    RESULT = "result"
    ERROR = "error"
    WARNING = "warning"
    IRREVERSIBLE = "irreversible"

    # Temporary obstacles
    SETTING_UP = "setting-up"
    FILLS_A_CACHE = "fills-a-cache"

    # With the cost of recording
    KEEPS_CHANGING = "keeps-changing"
    TOO_MANY_OPS = "too-many-ops"
    LIMIT = "limit"
    NO_GAIN = "no-gain"
    SIDE_EFFECT = "side-effect"  # which only `accelerate` declines
    UNSUPPORTED = "unsupported"


class Obstacle(NamedTuple):
    code: Code
    reason: str
    line: SourceLine | None = None  # the line of the user's code that is to blame
    stack: tuple[CodeType, ...] = ()  # the code that was running, if the obstacle lies in what Python did


class UnrecordableError(RuntimeError):
    """A call cannot be fused."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.obstacle = Obstacle(code, reason)

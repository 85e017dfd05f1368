"""Every private name of torch's that smallops uses, so that a new release has one place to break.

Only `native/abi/`, which probes torch's memory, has others. A lint rule keeps them out of the rest of the package.
"""

import operator
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch._C import TensorBase as TensorBase
from torch._C._autograd import CreationMeta as CreationMeta
from torch._decomp import decomposition_table as decomposition_table
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad, profiler
from torch.nn import Module
from torch.optim import optimizer
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data._utils import collate, fetch

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)  # so state that must be guarded is read by an `attrgetter`

_C: Any = torch._C
Getter = Callable[[Any], Any]

# Tensors

base_of: Getter = operator.attrgetter("_base")
cpp_address_of: Getter = operator.attrgetter("_cdata")
is_view: Getter = operator.methodcaller("_is_view")
is_zerotensor: Getter = operator.methodcaller("_is_zerotensor")
is_functional_tensor = torch._is_functional_tensor
get_creation_meta = _C._autograd._get_creation_meta
set_creation_meta = _C._autograd._set_creation_meta
make_subclass = torch.Tensor._make_subclass
tree_leaves = _pytree.tree_leaves
LEAF_SPEC = getattr(_pytree, "_LEAF_SPEC", None)  # one object, which stands for each leaf of each tree


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version  # an inference tensor has no counter


# Ops

schema_of: Getter = operator.attrgetter("_schema")
overload_name_of: Getter = operator.attrgetter("_overloadname")
cpp_function_of: Getter = operator.attrgetter("_op")
by_dispatch_key: Getter = operator.attrgetter("_op_dk")  # calls the kernel of one key
has_kernel_for_dispatch_key = _C._dispatch_has_kernel_for_dispatch_key
ScriptFunction = _C.ScriptFunction

variable_functions = _C._VariableFunctions  # the builtins of `torch` itself
variable_functions_module = torch._VF
nn_functions = _C._nn
linalg_functions = _C._linalg
special_functions = _C._special
fft_functions = _C._fft

foreach_lerp_ = torch._foreach_lerp_
is_all_true = torch._is_all_true
linalg_solve_ex = torch.ops.aten._linalg_solve_ex
flash_attention_for_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
softmax_backward_data = torch.ops.aten._softmax_backward_data
log_softmax_backward_data = torch.ops.aten._log_softmax_backward_data
native_multi_head_attention = torch.ops.aten._native_multi_head_attention
transformer_encoder_layer_fwd = torch.ops.aten._transformer_encoder_layer_fwd
safe_softmax = torch.ops.aten._safe_softmax

# Modes and dispatch keys

DisableTorchFunction = _C.DisableTorchFunction
DisableTorchFunctionSubclass = _C.DisableTorchFunctionSubclass
disable_current_modes = _python_dispatch._disable_current_modes
is_function_mode_enabled = _C._is_torch_function_mode_enabled
function_stack_length = _C._len_torch_function_stack
function_mode_at = _C._get_function_stack_at
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
dispatch_stack_length = _C._len_torch_dispatch_stack
dispatch_mode_at = _C._get_dispatch_stack_at
push_dispatch_mode = _C._push_on_torch_dispatch_stack
pop_dispatch_mode = _C._pop_torch_dispatch_stack

DispatchKey = _C.DispatchKey
BelowADInplaceOrView = _C._AutoDispatchBelowADInplaceOrView
ForceDispatchKeyGuard = _C._ForceDispatchKeyGuard
parse_dispatch_key = _C._dispatch_key_parse
is_dispatch_key_excluded = _C._dispatch_tls_is_dispatch_key_excluded
set_dispatch_key_excluded = _C._dispatch_tls_set_dispatch_key_excluded
included_dispatch_keys = _C._dispatch_tls_local_include_set
excluded_dispatch_keys = _C._dispatch_tls_local_exclude_set

MODE_QUERIES = (  # the functions through which a program could see a mode
    *(_C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic, is_function_mode_enabled),
    *(function_stack_length, function_mode_at, dispatch_stack_length, dispatch_mode_at, included_dispatch_keys),
    *(_C._dispatch_tls_is_dispatch_key_included, _C._dispatch_isTensorSubclassLike),
)

# Switches

set_grad_enabled = _C._set_grad_enabled
InferenceMode = _C._InferenceMode  # like `torch.inference_mode`, without its microseconds of Python
is_tracing = _C._is_tracing
are_functorch_transforms_active = _C._are_functorch_transforms_active
is_wrapper = _C._functorch.is_functorch_wrapped_tensor
is_grad_wrapper = _C._functorch.is_gradtrackingtensor
unwrapped = _C._functorch.get_unwrapped
is_cpp_profiler_enabled = _C._autograd._profiler_enabled
get_deterministic_algorithms = _C._get_deterministic_algorithms
get_fills_uninitialized_memory = _C._get_deterministic_fill_uninitialized_memory
enforces_grad_layout = getattr(_C, "_is_grad_layout_enforcement_enabled", lambda: True)  # older releases always do
top_saved_tensors_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)  # older releases lack it


def is_profiled() -> bool:
    """Return whether torch's profiler is on, in any thread."""
    return profiler._is_profiler_enabled


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


# Autograd

FunctionBase = _C._FunctionBase
ImperativeEngine = _C._ImperativeEngine
execution_engine = torch.autograd.Variable._execution_engine
node_classes_module = _C._functions
current_autograd_node = _C._current_autograd_node
current_graph_task_id = _C._current_graph_task_id
next_sequence_number = torch.autograd._get_sequence_nr
sequence_number_of: Getter = operator.methodcaller("_sequence_nr")
input_metadata_of: Getter = operator.attrgetter("_input_metadata")
function_of_node: Getter = operator.attrgetter("_forward_cls")
NODE_CLASS = "_backward_cls"  # the attribute of an `autograd.Function`

# Modules and optimizers

MODULE_MEMBERS = PARAMETERS, BUFFERS, SUBMODULES = "_parameters", "_buffers", "_modules"
MODULE_HOOKS = "_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks"
GLOBAL_MODULE_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)
parameters_of: Getter = operator.attrgetter(PARAMETERS)
buffers_of: Getter = operator.attrgetter(BUFFERS)
submodules_of: Getter = operator.attrgetter(SUBMODULES)
wrapped_call_impl = Module._wrapped_call_impl
call_impl = Module._call_impl
CALL_OVERRIDES = {"_compiled_call_impl": None, "_call_impl": call_impl}  # with what a class usually has
NAMES_IN_CALL_IMPL = {"torch", "_C", "_get_tracing_state", "_slow_forward", "forward"}  # besides those of the hooks
PARAMETRIZATION_CACHE = "_cache"  # the global of `torch.nn.utils.parametrize`

pre_step_hooks_of: Getter = operator.attrgetter("_optimizer_step_pre_hooks")
post_step_hooks_of: Getter = operator.attrgetter("_optimizer_step_post_hooks")
global_optimizer_pre_hooks = optimizer._global_optimizer_pre_hooks
global_optimizer_post_hooks = optimizer._global_optimizer_post_hooks
patch_step_function = optimizer.Optimizer._patch_step_function

# The compiler

eval_frame = _C._dynamo.eval_frame
DYNAMO = "torch._dynamo"
DYNAMO_ORIGINAL = "_torchdynamo_orig_callable"  # the attribute of a wrapper


def skip_in_dynamo(code: CodeType) -> None:
    if hasattr(eval_frame, "skip_code"):
        eval_frame.skip_code(code)
    else:
        actions = eval_frame._FrameAction
        eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))


def is_autograd_compiled() -> bool:
    compiler = sys.modules.get(f"{DYNAMO}.compiled_autograd")
    return bool(compiler and getattr(compiler, "compiled_autograd_enabled", True))


# Loading data

collating = collate
MapDatasetFetcher: Any = fetch._MapDatasetFetcher

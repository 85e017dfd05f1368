"""Whether a node or a leaf has hooks. One that was removed leaves an empty dict behind, which does not count."""

from smallops.compiler.primitives import out_of_line, scalar_loops
from smallops.compiler.structs import WORD, Object, Pointer
from smallops.native.abi import cpython
from smallops.native.abi.autograd import FACTS, HOOK_CLASSES, AutogradMeta, Counts, Node, NodeHook, Vector, meta_of
from smallops.native.abi.cpython import PyDict, PyObject, PyType
from smallops.native.runtime.memory import Word


def node_has_hooks(node: Node) -> bool:
    """Return whether a node has hooks other than those of `retain_grad`, which only store a gradient."""
    return _has_any(node.pre_hooks[0]) or _has_any(node.post_hooks[0]) or _has_any(node.tensor_hooks[0])


def tensor_has_hooks(leaf: AutogradMeta) -> bool:
    return _has_any(leaf.hooks[0]) or (bool(leaf.post_accumulate_hook) and _is_in_use(leaf.post_accumulate_hook))


def leaf_has_hooks(_: Object, arguments: Pointer[Object], count: int) -> Object:
    """A builtin that returns whether a leaf or its node has hooks."""
    return cpython.new_bool(_leaf_has_hooks(arguments[0]))


@out_of_line
def _leaf_has_hooks(leaf: Object) -> bool:
    meta = meta_of(leaf)
    if not meta:
        return False
    has_node = meta.accumulator[0] != 0 and Counts(meta.accumulator[FACTS.pointer_words - 1]).strong != 0
    return tensor_has_hooks(meta) or (has_node and node_has_hooks(Node(meta.accumulator[0])))


@scalar_loops
def _has_any(hooks: Vector) -> bool:
    found = False
    for address in range(hooks.begin, hooks.end, WORD):
        found |= _is_in_use(NodeHook(Word(address).value))
    return found


@out_of_line
@scalar_loops
def _is_in_use(hook: NodeHook) -> bool:
    for index in range(HOOK_CLASSES):
        if hook.virtual_functions == FACTS.hook_classes[index]:
            is_dict = PyType(PyObject(hook.functions).type).flags & cpython.DICT_SUBCLASS
            return not is_dict or PyDict(hook.functions).length != 0
    return True

"""What ties a view to its base in torch, and the search for those fields."""

from typing import Any

import torch

from smallops.compiler.primitives import External, external
from smallops.compiler.structs import WORD, Object, Struct, UInt8, UInt32, keep_forever
from smallops.native.abi import raw
from smallops.native.abi.autograd_probe import saved_address
from smallops.native.abi.libtorch import MAX_META_BYTES, SYMBOLS, TensorImpl, ThreadState, thread_state
from smallops.native.abi.probe import symbol_address
from smallops.native.abi.search import byte_at, expect, first, is_readable, offset_of, uint32_at, word_at, zeros


class ViewMeta(Struct):
    """What `TensorImpl.autograd` points to in a view."""

    virtual_functions: int
    base: TensorImpl
    view_function: int  # null unless the view cannot be made again from its strides
    is_shared: UInt8  # whether forward-mode differentiation has the same base
    version: UInt32  # its version when it was made
    creation: UInt8  # the mode in which it was made, which decides whether it may be written to


class ViewFacts(Struct):
    plain_meta: int  # the virtual table of the autograd record of a tensor that is no view
    view_meta: int  # the virtual table of a `ViewMeta`
    undefined: int  # the address of the undefined tensor
    replay_bit: int  # the bit of `ThreadState.modes` that has autograd replay views
    with_grad: int  # these three are values of `ViewMeta.creation`
    without_grad: int
    in_inference: int
    ellipsis: Object


VIEW_FACTS = ViewFacts.singleton()

copy_handle = external("copy_handle")  # a handle is the address of a pointer to a `TensorImpl`, which it owns
set_layout = external("set_layout")  # it works out the count of elements and the flags of contiguity too

_SYMBOLS = {
    copy_handle: ("torch_cpu", "aoti_torch_new_tensor_handle"),
    set_layout: ("c10", "_ZN3c1010TensorImpl21set_sizes_and_stridesENS_8ArrayRefINS_6SymIntEEES3_St8optionalIS2_E"),
}


def probe() -> dict[External, int]:
    """Find the offsets, fill in `VIEW_FACTS` and return the functions' addresses. The thread must be in no mode."""
    functions = {function: symbol_address(*names) for function, names in _SYMBOLS.items()}
    base = zeros(3)
    for _ in range(0x5ED):
        base.zero_()
    views = [base[0], torch.no_grad()(base.select)(0, 0), torch.inference_mode()(base.select)(0, 0), base.unbind()[0]]
    metas = [TensorImpl(each._cdata).autograd for each in views]
    codes = [torch._C._autograd._get_creation_meta(each).value for each in views]
    at_base = offset_of("a view's base", base._cdata, metas[0], MAX_META_BYTES)

    def has_version(at: int) -> bool:
        return all(uint32_at(each + at) == base._version for each in metas)

    version = first("a view's version", range(at_base + WORD, MAX_META_BYTES - WORD, 4), has_version)
    ViewMeta.place(
        base=at_base, view_function=at_base + WORD, is_shared=version - 4, version=version, creation=version + 4
    )
    expect([byte_at(each + version + 4) for each in metas] == codes and len(set(codes)) == 4, "how a view was made")
    expect(all(ViewMeta(each).is_shared == 1 and not ViewMeta(each).view_function for each in metas), "a plain view")
    with_function = torch.view_as_real(zeros(1, dtype=torch.complex64))
    expect(ViewMeta(TensorImpl(with_function._cdata).autograd).view_function, "a view's function")

    leaf: Any = zeros(1, requires_grad=True)
    product = leaf * base
    not_saved = product.grad_fn._raw_saved_self  # only `base` is needed
    VIEW_FACTS.undefined = word_at(saved_address(not_saved))
    expect(is_readable(VIEW_FACTS.undefined) and not TensorImpl(VIEW_FACTS.undefined).storage, "the undefined tensor")
    VIEW_FACTS.plain_meta = word_at(TensorImpl(leaf._cdata).autograd)
    VIEW_FACTS.view_meta = word_at(metas[0])
    VIEW_FACTS.with_grad, VIEW_FACTS.without_grad, VIEW_FACTS.in_inference, _ = codes
    VIEW_FACTS.ellipsis = keep_forever(...)
    state = ThreadState(raw.routine_at(symbol_address(*SYMBOLS[thread_state]), 0)())
    usual = state.modes
    with torch.autograd._force_original_view_tracking(True):
        VIEW_FACTS.replay_bit = state.modes ^ usual
    expect(VIEW_FACTS.replay_bit, "whether views are replayed")
    return functions

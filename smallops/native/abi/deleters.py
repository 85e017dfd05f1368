"""How a storage frees its memory: by calling a *deleter* with a *context*."""

from typing import Annotated

import numpy as np
import torch

from smallops.compiler.structs import WORD, Inline, Pointer, Struct
from smallops.native.abi.libtorch import PyTensor, StorageImpl
from smallops.native.abi.search import expect, word_at, zeros

ALLOCATED, BORROWED = KINDS = range(2)  # memory from torch's allocator, and another object's, as `from_numpy` gives


class Owner(Struct):
    """A view of a `StorageImpl`."""

    deleter: int
    context: int


class Deleters(Struct):
    """The addresses of C functions, for each kind of memory."""

    usual: Annotated[Pointer[int], Inline(len(KINDS))]  # torch's
    deferring: Annotated[Pointer[int], Inline(len(KINDS))]  # those of `runtime.leases`


DELETERS = Deleters.singleton()


def probe() -> None:
    """Find the offsets and torch's deleters, or raise `ProbeError`."""
    tensors = zeros(3), zeros(5), torch.from_numpy(np.zeros(3)), torch.from_numpy(np.zeros(5))
    storages = [PyTensor(id(each)).impl.storage for each in tensors]
    deleter, context = (StorageImpl.fields["data"].offset + words * WORD for words in (1, 2))
    if word_at(storages[0].address + deleter) == storages[0].data:  # C++ libraries differ in the order
        deleter, context = context, deleter
    Owner.place(deleter=deleter, context=context)
    first, second, third, fourth = (Owner(each.address) for each in storages)
    expect((first.context, second.context) == (storages[0].data, storages[1].data), "a storage's context")
    expect(first.deleter == second.deleter != third.deleter == fourth.deleter, "a storage's deleter")
    DELETERS.usual[ALLOCATED] = first.deleter
    DELETERS.usual[BORROWED] = third.deleter

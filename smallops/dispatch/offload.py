"""The `cuda` route: a large op on CPU tensors runs on the GPU, and its result comes back."""

from collections.abc import Callable, Sequence

import torch


def available() -> bool:
    return torch.cuda.is_available()


def to_gpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cuda()


def on_gpu(reference: Callable[..., torch.Tensor], keywords: Sequence[str], *values: object) -> torch.Tensor | None:
    """Call `reference` on the GPU, or return None to leave that to the CPU. The last `values` go with `keywords`."""
    if _rounds_to_tf32():
        return None
    positional = len(values) - len(keywords)
    try:
        moved = [to_gpu(value) if isinstance(value, torch.Tensor) else value for value in values]
        return reference(*moved[:positional], **dict(zip(keywords, moved[positional:], strict=True))).cpu()
    except RuntimeError:  # out of memory, say. If the call itself is at fault, the CPU raises its own error.
        return None


def _rounds_to_tf32() -> bool:
    """Return whether the GPU may round products to TF32. The program never allowed that for its CPU tensors."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32

"""The versions of a stand-in's operands, from when it began to wait.

No step waits if the function's own code could change an operand in the meantime. A hook or a
submodule that keeps the tensor still can, and then the old values are gone.
"""

from torch import Tensor
from torch.compiler import is_compiling

from .._compat import version_of

Stamp = tuple[tuple[Tensor, int], ...]


def stamp_of(*operands: Tensor | None) -> Stamp:
    if is_compiling():
        return ()
    return tuple([(x, version_of(x)) for x in operands if x is not None and not x.is_inference()])


def check_unchanged(stamp: Stamp, op: str) -> None:
    for x, version in stamp:
        if version_of(x) != version:
            raise RuntimeError(
                f"fusewise: {op} runs together with a later step, and a hook or a submodule has "
                "changed its input or its weight in place since. Pass the module whose forward "
                "calls it to patch's `exclude`."
            )

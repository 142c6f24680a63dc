"""The checks of the arguments of a function with a matrix product."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Checks:
    """Errors that name the function and the argument, as the ops' own do."""

    def __init__(self, function: str) -> None:
        self.function = function

    def fail(self, name: str, came: object, accepted: str) -> None:
        raise RuntimeError(f"fusewise.{self.function}: {name} is {came}, but must be {accepted}")

    def tensors(self, required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
        """That they are tensors, on the device of the first."""
        given = {**required, **{name: t for name, t in optional.items() if t is not None}}
        first = next(iter(given))
        for name, value in given.items():
            if not isinstance(value, Tensor):
                kind = type(value).__name__
                raise TypeError(
                    f"fusewise.{self.function}: {name} is a {kind}, but must be a tensor"
                )
            if value.device != given[first].device:
                self.fail(name, f"on {value.device}", f"on {given[first].device} like {first}")

    def shape(self, name: str, tensor: Tensor | None, *sizes: int | str) -> None:
        """A string stands for any size."""
        if tensor is None:
            return
        pairs = zip(tensor.shape, sizes, strict=False)
        if tensor.ndim != len(sizes) or any(not isinstance(b, str) and a != b for a, b in pairs):
            self.fail(name, list(tensor.shape), f"[{', '.join(map(str, sizes))}]")

    def floats(
        self,
        dtype_of: Callable[[Tensor], torch.dtype] = lambda t: t.dtype,
        /,
        **tensors: Tensor | None,
    ) -> None:
        """That they have one float dtype."""
        first = next(iter(tensors))
        dtypes = {name: dtype_of(t) for name, t in tensors.items() if t is not None}
        if dtypes[first] not in FLOAT_DTYPES:
            self.fail(first, dtypes[first], "float32, float16, bfloat16 or float64")
        for name, dtype in dtypes.items():
            if dtype != dtypes[first]:
                self.fail(name, dtype, f"{dtypes[first]} like {first}")

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool):
            raise TypeError(f"fusewise.{self.function}: {name} is {value!r}, but must be a bool")
        return value

    def indices(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype != torch.int64:
            self.fail(name, tensor.dtype, "torch.int64")

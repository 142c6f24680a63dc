"""Mends the dtypes that an AOTInductor package of torch 2.11 passes to our ops.

It stores them by export's numbers, and reads them by those of `c10::ScalarType`.
"""

import copy
from typing import Any

import torch
from torch._export.serde.serialize import deserialize_scalar_type
from torch._inductor import extern_node_serializer as serializer

_C10_NUMBERS = {
    torch.int8: 1,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bfloat16: 15,
    torch.float8_e5m2: 23,
    torch.float8_e4m3fn: 24,
}
_serialize = serializer.serialize_extern_kernel_node


def _with_c10_numbers(extern_kernel_node: Any) -> Any:
    stored: Any = copy.deepcopy(_serialize(extern_kernel_node))
    if stored.node.target.startswith("fusewise::"):
        for given in stored.node.inputs:
            if given.arg.type == "as_scalar_type":
                number = _C10_NUMBERS[deserialize_scalar_type(given.arg.value)]
                given.arg = type(given.arg).create(as_scalar_type=number)
    return stored


serializer.serialize_extern_kernel_node = _with_c10_numbers

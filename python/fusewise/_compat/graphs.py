"""What a CUDA graph depends on, and what tells of autograd's graph."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_C: Any = torch._C

# The settings of the process that choose kernels or dtypes.
SETTINGS: tuple[Callable[[], Any], ...] = (
    torch.get_default_dtype,
    lambda: _C._get_fp32_precision_getter("cuda", "matmul"),
    lambda: _C._get_fp32_precision_getter("cuda", "conv"),
    lambda: _C._get_fp32_precision_getter("cuda", "rnn"),
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_accumulation,
    _C._get_blas_preferred_backend,
    _C._get_cudnn_enabled,
    _C._get_cudnn_benchmark,
    _C._get_cudnn_deterministic,
    _C._get_deterministic_algorithms,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_math_sdp_allow_fp16_bf16_reduction,
    lambda: tuple(_C._get_sdp_priority_order()),
    torch.backends.mha.get_fastpath_enabled,
)

count_dispatch_modes = _C._len_torch_dispatch_stack
# Whether the backward pass that is running was given `retain_graph`.
retains_graph = _C._autograd._get_current_graph_task_keep_graph


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def current_stream_handle(device: torch.device) -> int:
    return _C._cuda_getCurrentRawStream(device.index)


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """One that does not own its memory."""
    return _C._construct_storage_from_data_pointer(address, device, size)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def leaves_of(value: Any, kind: type) -> list[Any]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, kind)]


map_leaves = tree_map_only
DispatchMode = TorchDispatchMode
read_scalar = torch.ops.aten._local_scalar_dense.default
attention_backends = nn.attention._cur_sdpa_kernel_backends


def written_by(op: Any, args: Sequence[Any], keywords: dict[str, Any]) -> list[Tensor]:
    """The tensors that an op changes in place. A Python function changes none."""
    parameters = op._schema.arguments if hasattr(op, "_schema") else ()
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | keywords
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return leaves_of(written, Tensor)


def rnn_tables(rnn: nn.RNNBase, swap: Callable[[Any], Any]) -> dict[str, Any]:
    """Its attributes that list its weights once more, with each swapped."""
    weights = [*map(swap, rnn._flat_weights)]
    references = [None if weight is None else weakref.ref(weight) for weight in weights]
    return {"_flat_weights": weights, "_flat_weight_refs": references}


def is_watched(tensor: Tensor) -> bool:
    """Whether someone wants to see its gradient."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def python_function_of(node: Any) -> type | None:
    """The `autograd.Function` that made this node, if one did."""
    return getattr(node, "_forward_cls", None)


def as_parameter_like(data: Tensor, parameter: Tensor) -> Tensor:
    """A new leaf, with the class and the attributes of the parameter."""
    leaf = Tensor._make_subclass(type(parameter), data, True)
    vars(leaf).update(vars(parameter))
    return leaf


# Each is one launch for many tensors of a dtype.
copy_each, multiply_each, add_to_each = (
    torch._foreach_copy_,
    torch._foreach_mul,
    torch._foreach_add_,
)

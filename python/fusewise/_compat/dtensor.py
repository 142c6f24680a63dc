"""DTensor's rules. The import hook turns an ImportError or AttributeError here into a warning."""

from typing import Any

from torch import Tensor

from .ops import Function, OpOverload


class DTensorRules:
    def __init__(self) -> None:
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo
        from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

        self._dispatcher: Any = DTensor._op_dispatcher
        self._schema_info = RuntimeSchemaInfo
        self.strategy_type = OpStrategy
        self.expand_to_mesh = expand_to_full_mesh_op_strategy

    def set_strategy(self, op: OpOverload, strategy: Function, cache_keywords: list[str]) -> None:
        """DTensor caches its answers under the positional arguments and these keywords."""
        key = self._schema_info(static_argnum=0, static_kwargkey=cache_keywords or None)
        self._dispatcher.sharding_propagator.register_op_strategy(op, strategy, key)

    def set_handler(self, op: OpOverload, handler: Function) -> None:
        """`handler(op, args, keywords)` then runs in place of all of DTensor's own logic."""
        self._dispatcher._custom_op_handlers[op] = handler

    @staticmethod
    def local(tensor: Any) -> Tensor:
        """The shard itself, where `to_local` would give a view that autograd tracks."""
        return tensor._local_tensor

    def placed_like(self, local: Tensor, model: Any) -> Tensor:
        return self._dispatcher.wrap(local, model._spec)

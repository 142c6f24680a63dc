"""A call's key: all that its kernels depend on. Calls with equal keys may share a recording."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import graphs as compat
from .._compat.autograd import may_hook_saved_tensors
from .._compat.modules import has_global_hooks
from .._compat.tracing import count_function_modes, only_sets_default_device
from .._extension import ModuleRules, fingerprint_of_arguments, fingerprint_of_module, signature
from .._loss_only import is_loss_only
from .._products.plain_autograd import needs_plain_autograd


class Refusal(Exception):
    """Says why a call cannot be recorded, in the words of the report."""


class Key(NamedTuple):
    arguments: int
    state: int
    modes: tuple[Any, ...]


class Call:
    """Raises a `Refusal` if something that it depends on cannot be compared."""

    def __init__(
        self,
        function: Callable[..., Any],
        module: nn.Module,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        rules: ModuleRules,
        device_type: str,
    ) -> None:
        self.function, self.module, self.arguments = function, module, arguments
        self._rules, self._device_type = rules, device_type
        given, self.inputs, device = _compared(fingerprint_of_arguments(arguments, device_type))
        held, self.state, home = _compared(fingerprint_of_module(module, device_type, rules))
        if device and home and device != home:
            raise Refusal("it uses several devices")
        if not (device or home):
            raise Refusal("it has no tensor on a GPU")
        self.device: torch.device = device or home
        self.key = Key(given, held, modes())

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.state]

    def run(self, arguments: Any = None) -> Any:
        args, keywords = arguments or self.arguments
        return self.function(self.module, *args, **keywords)

    def has_same_state(self) -> bool:
        now = fingerprint_of_module(self.module, self._device_type, self._rules)
        return type(now) is tuple and now[0] == self.key.state

    def require_no_change(self) -> None:
        """A replay would not repeat what Python has done."""
        if not self.has_same_state():
            raise Refusal("its call changes attributes of the model")
        now = _compared(fingerprint_of_arguments(self.arguments, self._device_type))
        if now[0] != self.key.arguments:
            raise Refusal("its call changes its arguments")


def _compared(fingerprint: Any) -> tuple[int, list[Tensor], Any]:
    if type(fingerprint) is str:
        raise Refusal(fingerprint)
    return fingerprint


def modes() -> tuple[Any, ...]:
    """Of grad mode, autocast, `loss_only` and the back ends."""
    device = torch.get_default_device() if count_function_modes() else None
    return signature(()), device, is_loss_only(), *[setting() for setting in compat.SETTINGS]


def obstacle() -> str | None:
    """What in this thread would miss the ops of any module that is replayed."""
    if needs_plain_autograd():
        return "it is traced, transformed or unfused"
    if compat.count_dispatch_modes() or (count_function_modes() and not only_sets_default_device()):
        return "a mode watches its ops"
    if may_hook_saved_tensors() or compat.is_in_backward():
        return "it runs inside a checkpoint, a backward pass, or hooks on saved tensors"
    if has_global_hooks():
        return "there is a global module hook"
    return "anomaly detection is on" if torch.is_anomaly_enabled() else None


def host_generators(device: torch.device) -> list[Any]:
    """Their states. A graph would repeat what it drew from them, as for LayerDrop."""
    states: list[Any] = [random.getstate()]
    if numpy := sys.modules.get("numpy.random"):
        _, words, *position = numpy.get_state()
        states += [words.tobytes(), position]
    return states if device.type == "cpu" else [*states, torch.get_rng_state().tolist()]

"""Which modules a call of `patch` or `unpatch` is about."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Protocol

from torch import nn

from .._compat.modules import parameters_of

EXCLUDED = "it is excluded"
# About a transformer's block. A replay of less would cost the host as much as it saves.
_FEWEST_RECORDED_LAYERS = 5

Exclusion = str | type[nn.Module]


class DiffusersPipeline(Protocol):
    @property
    def components(self) -> Mapping[str, Any]: ...


class TransformersPipeline(Protocol):
    @property
    def model(self) -> nn.Module: ...

    def preprocess(self, *args: Any, **keywords: Any) -> Any: ...


# These hold modules, but are none.
Pipeline = DiffusersPipeline | TransformersPipeline


def roots_of(function: str, model: nn.Module | Pipeline) -> dict[str, nn.Module]:
    """The outermost modules, by the prefix of their submodules' names."""
    if isinstance(model, nn.Module):
        return {"": model}
    components = getattr(model, "components", None)
    if components is None and hasattr(model, "preprocess") and hasattr(model, "model"):
        components = {name: getattr(model, name, None) for name in ("model", "assistant_model")}
    if not isinstance(components, Mapping):
        raise TypeError(
            f"fusewise.{function}: model is a {type(model).__name__}, but must be a "
            "torch.nn.Module or a pipeline of transformers or diffusers"
        )
    return {name: part for name, part in components.items() if isinstance(part, nn.Module)}


def named_modules(
    roots: Mapping[str, nn.Module], *, remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    seen: set[nn.Module] = set()
    for prefix, root in roots.items():
        yield from root.named_modules(seen, prefix, remove_duplicate)


def recordable(root: nn.Module) -> Iterator[nn.Module]:
    """The modules whose calls `graphs=True` may record."""
    for module in root.modules():
        layers = sum(bool(parameters_of(each)) for each in module.modules())
        is_called = type(module).forward is not nn.Module.forward
        if is_called and (module is root or layers >= _FEWEST_RECORDED_LAYERS):
            yield module


def excluded_modules(
    roots: Mapping[str, nn.Module], exclude: Exclusion | Iterable[Exclusion]
) -> set[nn.Module]:
    """The modules that `exclude` matches under any of their names, and all that they hold."""
    if isinstance(exclude, str | type) or not isinstance(exclude, Iterable):
        exclude = [exclude]
    named = list(named_modules(roots, remove_duplicate=False))
    matched: list[nn.Module] = []
    for item in exclude:
        if isinstance(item, str):
            found = [module for name, module in named if fnmatchcase(name, item)]
            if not found:
                warnings.warn(f"fusewise.patch: no module is named {item!r}", stacklevel=3)
        elif isinstance(item, type) and issubclass(item, nn.Module):
            found = [module for _, module in named if isinstance(module, item)]
        else:
            what = item.__name__ if isinstance(item, type) else f"a {type(item).__name__}"
            raise TypeError(
                f"fusewise.patch: exclude holds {what}, but takes only names of modules and "
                "subclasses of torch.nn.Module"
            )
        matched += found
    return {inner for module in matched for inner in module.modules()}

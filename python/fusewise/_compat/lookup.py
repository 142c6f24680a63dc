"""Finds a private name of torch."""

from typing import Any

import torch


def find(path: str) -> Any:
    """`torch.PATH`, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def need(path: str, feature: str) -> Any:
    found = find(path)
    if found is None:
        raise NotImplementedError(
            f"fusewise cannot support {feature} in torch {torch.__version__}, "
            f"which has no torch.{path}"
        )
    return found

"""How reports name modules."""

import re


def in_any_layer(name: str) -> str:
    """`layers.3.mlp` as `layers.*.mlp`."""
    return re.sub(r"\b\d+\b", "*", name)

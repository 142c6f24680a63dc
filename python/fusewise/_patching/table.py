"""Every rule, by the classes that it knows."""

from . import activations, experts, mlps, norms
from .rule import Rule, path_of

RULES: tuple[Rule, ...] = (
    activations.Activation(),
    mlps.LlamaMLP(),
    mlps.Phi3MLP(),
    mlps.T5GatedMLP(),
    mlps.TimmSwiGLU(),
    mlps.TimmGluMlp(),
    mlps.DiffusersSwiGLU(),
    mlps.DiffusersGEGLU(),
    mlps.DiffusersGELU(),
    norms.LlamaNorm(),
    norms.GemmaNorm(),
    norms.GptOssNorm(),
    norms.T5Norm(),
    experts.MixtralExperts(),
    experts.GptOssExperts(),
    experts.DeepseekRouter(),
)
_BY_PATH = {path: rule for rule in RULES for path in rule.classes}


def find_rule(cls: type) -> tuple[Rule, type] | None:
    """The rule for a class, and the known class that it is or derives from."""
    for base in reversed(cls.__mro__):
        if rule := _BY_PATH.get(path_of(base)):
            return rule, base
    return None

"""Prints what `fusewise.patch` fuses in the causal language models of the installed transformers.

Each model type is built from its default configuration on the meta device, so this needs neither
weights nor a network.
"""

import argparse
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from . import PatchReport, patch


def _is_gated_mlp(module: nn.Module) -> bool:
    names = ("gate_proj", "gate_up_proj", "w3", "wi_1")
    return any(isinstance(getattr(module, name, None), nn.Linear) for name in names) and bool(
        re.search("MLP|Mlp|FeedForward|FFN|Dense|Expert", type(module).__name__)
    )


def _is_named(pattern: str) -> Callable[[nn.Module], bool]:
    return lambda module: bool(re.search(pattern, type(module).__name__))


def _is_rms_norm(module: nn.Module) -> bool:
    return "RMSNorm" in type(module).__name__ and not any(map(_is_rms_norm, module.children()))


# Which modules each column is about, and the op that they should run. These go by names, so that
# the count does not depend on what patch recognises.
_PARTS: dict[str, tuple[Callable[[nn.Module], bool], str]] = {
    "gated MLPs": (_is_gated_mlp, "gated_"),
    "RMSNorms": (_is_rms_norm, "rms_norm"),
    "experts": (_is_named("Experts$"), "gated_experts"),
    "routers": (_is_named("Router$"), "_topk"),
}
# Fusions that have no module of their own.
_OPS = {"add + norm": r"add_\w+_norm", "rotary": "rope", "loss": "cross_entropy"}
COLUMNS = (*_PARTS, *_OPS)
Row = dict[str, bool | None]


def row_of(model: nn.Module, report: PatchReport) -> Row:
    """For each column, whether all such parts are fused, or None if the model has none."""
    details = {name: entry.detail.partition(";")[0] for name, entry in report.replaced.items()}
    row: Row = {}
    for column, (is_part, op) in _PARTS.items():
        fused = [op in details.get(name, "") for name, m in model.named_modules() if is_part(m)]
        row[column] = all(fused) if fused else None
    for column, op in _OPS.items():
        row[column] = any(re.search(op, detail) for detail in details.values())
    if not (row["rotary"] or any(map(_is_named("Rotary"), model.modules()))):
        row["rotary"] = None
    return row


def _build(model_type: str) -> Any:
    import transformers

    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = transformers.AutoConfig.for_model(model_type)
        return transformers.AutoModelForCausalLM.from_config(config)


def summary(rows: Iterable[Row]) -> str:
    """A Markdown table of the number of model types."""
    joined = [
        {"all gated MLPs and RMSNorms": None if both == {None} else False not in both} | row
        for row in rows
        for both in [{row["gated MLPs"], row["RMSNorms"]}]
    ]
    lines = ["| part | types that have it | fused |", "|---|---|---|"]
    for column in joined[0] if joined else ():
        values = [row[column] for row in joined if row[column] is not None]
        if values:
            share = f"{values.count(True)} ({values.count(True) / len(values):.0%})"
            lines.append(f"| {column} | {len(values)} | {share} |")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m fusewise.coverage", description=__doc__)
    parser.add_argument("types", nargs="*", help="such as llama or qwen3_moe (default: all)")
    parser.add_argument("--reports", action="store_true", help="print each model's report too")
    arguments = parser.parse_args(argv)

    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as KNOWN

    if unknown := [name for name in arguments.types if name not in KNOWN]:
        parser.error(f"transformers {transformers.__version__} has no causal model {unknown[0]!r}")
    transformers.logging.set_verbosity_error()
    print(f"| type | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    rows, unbuilt = [], []
    for model_type in arguments.types or KNOWN:
        try:
            model = _build(model_type)
        except Exception:  # Some default configurations lack what their model needs.
            unbuilt.append(model_type)
            continue
        report = patch(model)
        rows.append(row := row_of(model, report))
        cells = ({True: "yes", False: "no", None: ""}[row[column]] for column in COLUMNS)
        print(f"| {model_type} | {' | '.join(cells)} |", flush=True)
        if arguments.reports:
            print(report)
    print(f"\ntransformers {transformers.__version__}, {len(rows)} types:\n\n{summary(rows)}")
    if unbuilt:
        print(f"\nNo model could be built from the default configuration of {', '.join(unbuilt)}.")


if __name__ == "__main__":
    main()

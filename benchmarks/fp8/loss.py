"""How much FP8 raises a trained model's loss on a text, beside torchao's row scales."""

import argparse
import copy
import dataclasses
import statistics
from pathlib import Path
from typing import Any

import torch

import fusewise

from . import write

LENGTH = 512


def _with_torchao(model: Any) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name("rowwise")
    emulated = dataclasses.replace(config, emulate=model.device.type == "cpu")
    convert_to_float8_training(model.model.layers, config=emulated)


CONTENDERS = {
    "bfloat16": lambda _: None,
    "fusewise": lambda model: fusewise.patch(model, fp8="always"),
    "torchao": _with_torchao,
}


@torch.no_grad()
def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser("python -m benchmarks.fp8.loss", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="default: %(default)s"
    )
    parser.add_argument(
        "--passages", type=int, default=32, help=f"of {LENGTH} tokens (default: 32)"
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the losses here")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = torch.tensor(tokenizer(arguments.text.read_text(), verbose=False).input_ids)
    if not 0 < arguments.passages <= len(ids) // LENGTH:
        parser.error(f"the text has {len(ids) // LENGTH} passages")
    passages = ids.unfold(0, LENGTH, len(ids) // arguments.passages)[:, None].to(device)

    losses = {}
    for name, switch_on in CONTENDERS.items():
        switch_on(model := copy.deepcopy(original).to(device))
        losses[name] = [model(x, labels=x, use_cache=False).loss.item() for x in passages]
        print(f"{name:10}{statistics.mean(losses[name]):.4f}", flush=True)
    write(arguments.json, "fp8_loss", losses, on_gpu=device == "cuda")


if __name__ == "__main__":
    main()

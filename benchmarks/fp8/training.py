"""Trains a Llama of 123M parameters on a text: twice in bfloat16, and once with FP8."""

import argparse
import math
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fusewise

from . import write

SIZES = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "tie_word_embeddings": True,
}
BATCH, LENGTH, HELD_OUT_BATCHES = 8, 512, 32
PEAK_RATE, WARM_UP = 6e-4, 100
# The seed, which decides the first weights and the order of the text, and `patch`'s fp8.
RUNS: dict[str, tuple[int, Any]] = {
    "bfloat16": (0, False),
    "bfloat16, another seed": (1, False),
    "FP8": (0, "always"),
}


def _rate(step: int, steps: int) -> float:
    return min((step + 1) / WARM_UP, 0.55 + 0.45 * math.cos(math.pi * step / steps))


def train(passages: Tensor, vocabulary: int, steps: int, seed: int, fp8: Any) -> dict[str, Any]:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **SIZES)).train()
    report = fusewise.patch(model, keep_logits=False, fp8=fp8)
    optimiser = torch.optim.AdamW(model.parameters(), PEAK_RATE, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: _rate(step, steps))

    @torch.autocast("cuda", torch.bfloat16)
    def loss_of(ids: Tensor) -> Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    held_out, rest = passages.cuda().tensor_split([BATCH * HELD_OUT_BATCHES])
    losses = []
    for ids in rest[torch.randperm(len(rest))].split(BATCH)[:steps]:
        (loss := loss_of(ids)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        final = statistics.mean(loss_of(ids).item() for ids in held_out.split(BATCH))
    curve = [round(loss, 3) for loss in torch.stack(losses).tolist()]
    return {"held_out": final, "fp8_layers": len(report.fp8), "losses": curve}


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser("python -m benchmarks.fp8.training", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM2-135M", help="default: %(default)s"
    )
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the curves here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    paragraphs = [f"{text}\n\n" for text in arguments.text.read_text().split("\n\n")]
    ids = torch.tensor([i for each in tokenizer(paragraphs, verbose=False).input_ids for i in each])
    if len(ids) < (needed := (arguments.steps + HELD_OUT_BATCHES) * BATCH * LENGTH):
        parser.error(f"the text has {len(ids):,} tokens, but must have {needed:,}")
    passages = ids.unfold(0, LENGTH, LENGTH)
    passages = passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]

    with ProcessPoolExecutor(len(RUNS), multiprocessing.get_context("spawn")) as pool:
        shared = passages, len(tokenizer), arguments.steps
        started = {name: pool.submit(train, *shared, *run) for name, run in RUNS.items()}
        runs = {name: future.result() for name, future in started.items()}
    for name, run in runs.items():
        print(f"{name:25}{run['held_out']:.4f}, with {run['fp8_layers']} layers in FP8")
    write(arguments.json, "fp8_training", runs, on_gpu=True)


if __name__ == "__main__":
    main()

"""Times whole models: eager, with Liger's SwiGLU and RMSNorm, and after fusewise.patch.

Needs transformers. The rows for the GPU are left out where there is none.
"""

import argparse
import copy
import functools
import gc
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP, GptOssRMSNorm

import fusewise

from . import liger
from .measure import Settings, describe_machine, summary_of
from .targets import Check
from .timing import wall_times

Row = dict[str, Any]
Run = Callable[[nn.Module], torch.Tensor]

LLAMA = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
# gpt-oss-20b.
GPT_OSS = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
}
CPU_MODELS = {
    "llama": {
        "num_hidden_layers": 4,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 1000,
    },
    "gpt2": {"num_hidden_layers": 2, "hidden_size": 768, "num_attention_heads": 12},
}
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
}


def _with_liger(model: nn.Module) -> None:
    """Swaps in Liger's modules. Its own patching would change the classes of transformers too."""
    import torch.distributed.tensor  # Liger uses it without importing it.
    from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP

    modules: dict[str, Any] = dict(model.named_modules())
    for name, old in modules.items():
        with torch.device("meta"):
            if type(old).__name__.endswith("RMSNorm"):
                new = LigerRMSNorm(len(old.weight), old.variance_epsilon)
                new.weight = old.weight
            elif type(old).__name__ == "LlamaMLP":
                new = LigerSwiGLUMLP(old.config)
                new.gate_proj, new.up_proj, new.down_proj = (
                    old.gate_proj,
                    old.up_proj,
                    old.down_proj,
                )
            else:
                continue
        model.set_submodule(name, new)


def _contenders(model: nn.Module, run: Run) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """Versions of the model that share its weights, and the errors of a peer that does not run."""

    def version(change: Callable[[nn.Module], None]) -> nn.Module:
        twin = copy.deepcopy(model, {id(p): p for p in model.parameters()})
        change(twin)
        run(twin)
        return twin

    models, errors = {"eager": model}, {}
    if next(model.parameters()).is_cuda and liger.version():
        try:
            models["liger"] = version(_with_liger)
        except Exception as error:
            errors["liger"] = summary_of(error)
    return models | {"fusewise": version(lambda twin: print(fusewise.patch(twin)))}, errors


def _peak_gib(run: Run, model: nn.Module) -> float:
    torch.cuda.reset_peak_memory_stats()
    run(model)
    return torch.cuda.max_memory_allocated() / 2**30


def _measure(
    label: str, model: nn.Module, run: Run, rounds: int, memory: bool = False
) -> Iterator[Row]:
    """A row of times, and on a GPU one of peak memory if asked."""
    device = next(model.parameters()).device.type
    models, errors = _contenders(model, run)
    # All compute the same function, so these should be close.
    results = {
        name: run(each).float().square().mean().sqrt().item() for name, each in models.items()
    }
    steps = {name: functools.partial(run, each) for name, each in models.items()}
    times = {name: us / 1000 for name, us in wall_times(steps, device, rounds).items()}
    yield {"label": label, "unit": "ms", "values": times, "result_rms": results, "errors": errors}
    if memory and device == "cuda":
        peaks = {name: _peak_gib(run, each) for name, each in models.items()}
        yield {"label": f"{label}, peak memory", "unit": "GiB", "values": peaks, "errors": errors}


def _training_step(loss_of: Run) -> Run:
    def step(model: nn.Module) -> torch.Tensor:
        loss = loss_of(model)
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step


def _inference(ids: torch.Tensor) -> Run:
    return torch.no_grad()(lambda model: model(ids, use_cache=False)[0])


class Benchmark:
    def __init__(self, device: str, tiny: bool, rounds: int) -> None:
        self.device, self.tiny, self.rounds = device, tiny, rounds
        self.tokens = (2, 16) if tiny else (4, 2048)

    def _config(self, family: str, sizes: dict[str, int], **options: Any) -> Any:
        if self.tiny:
            sizes = {name: TINY.get(name, size) for name, size in sizes.items()}
        return transformers.AutoConfig.for_model(family, **sizes, **options)

    def llama(self) -> Iterator[Row]:
        config = self._config("llama", LLAMA)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            ids = torch.randint(config.vocab_size, self.tokens)
        step = _training_step(lambda model: model(ids, labels=ids, use_cache=False).loss)
        yield from _measure("llama, training step", model.train(), step, self.rounds, memory=True)
        yield from _measure(
            "llama, one token", model.eval(), _inference(ids[:1, :1]), 5 * self.rounds
        )

    def gpt_oss(self) -> Iterator[Row]:
        """The half of a decoder layer that is not attention: norm, router and experts."""
        config = self._config("gpt_oss", GPT_OSS, experts_implementation="grouped_mm")
        with torch.device(self.device):
            layer = nn.Sequential(GptOssRMSNorm(config.hidden_size), GptOssMLP(config)).bfloat16()
            x = torch.randn(*self.tokens, config.hidden_size, dtype=torch.bfloat16)
        for parameter in layer[1].parameters():
            nn.init.normal_(parameter, std=0.02)
        step = _training_step(lambda layer: layer(x.detach().requires_grad_())[0].square().mean())
        yield from _measure("gpt-oss layer, training step", layer, step, self.rounds, memory=True)

    def cpu(self) -> Iterator[Row]:
        ids = torch.randint(100, (1, 16 if self.tiny else 256))
        for family, sizes in CPU_MODELS.items():
            model = transformers.AutoModel.from_config(self._config(family, sizes)).eval()
            yield from _measure(f"{family}, CPU inference", model, _inference(ids), self.rounds)


# The most that fusewise may take, as a share of a peer's figure.
TARGETS = {
    "llama, training step": ("liger", 1.02),
    "llama, training step, peak memory": ("liger", 0.9),
    "llama, one token": ("eager", 0.85),
}


def _checks(row: Row) -> list[Check]:
    peer, bound = TARGETS.get(row["label"], ("", 0))
    values = row["values"]
    return [Check(f"x {peer}", values["fusewise"] / values[peer], bound)] if peer in values else []


def _line(row: Row) -> str:
    values = row["values"]
    ratios = {
        name: values["fusewise"] / value for name, value in values.items() if name != "fusewise"
    }
    parts = [
        row["label"],
        " ".join(f"{name} {value:.2f}" for name, value in values.items()) + f" {row['unit']}",
        ", ".join(f"{ratio:.3f}x {name}" for name, ratio in ratios.items()),
        *(
            f"target {c['bound']}{c['what']}: {'met' if c['met'] else 'MISS'}"
            for c in row["checks"]
        ),
        *(f"{name} FAILED: {error}" for name, error in row["errors"].items()),
    ]
    if row["label"] in TARGETS and not row["checks"]:
        parts.append("target not checked")
    return " | ".join(parts)


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help="llama, gpt_oss or cpu (default: all that this machine can run)")
    add(
        "--json",
        type=Path,
        default=Path("benchmark-models.json"),
        metavar="PATH",
        help="default: %(default)s",
    )
    add("--rounds", type=int, default=9, help="timed runs of each contender (default: 9)")
    add("--threads", type=int, default=2, help="for the CPU (default: 2)")
    add(
        "--tiny",
        action="store_true",
        help="try the benchmark on tiny models, with or without a GPU",
    )
    arguments = parser.parse_args(argv)
    possible = (
        ["llama", "gpt_oss", "cpu"] if torch.cuda.is_available() or arguments.tiny else ["cpu"]
    )
    for part in arguments.parts:
        if part not in possible:
            parser.error(f"cannot run {part!r}; this machine can run {', '.join(possible)}")
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be positive")
    arguments.parts = arguments.parts or possible
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments, start = _arguments(argv), time.monotonic()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    benchmark = Benchmark(device, arguments.tiny, arguments.rounds)
    settings = Settings("cpu", (), arguments.rounds, arguments.threads, arguments.tiny)
    machine = describe_machine(settings) | {
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "transformers": transformers.__version__,
        "liger": liger.version(),
    }
    rows: list[Row] = []
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        print(f"[{time.monotonic() - start:3.0f}s] building {part}", flush=True)
        gc.collect()  # The last model must not count towards this one's peak memory.
        for row in getattr(benchmark, part)():
            row["checks"] = [] if arguments.tiny else [asdict(check) for check in _checks(row)]
            rows.append(row)
            print(f"[{time.monotonic() - start:3.0f}s] {_line(row)}", flush=True)
            results = {"machine": machine, "tiny": arguments.tiny, "rows": rows}
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Written to {arguments.json}")


if __name__ == "__main__":
    main()

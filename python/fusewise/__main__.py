"""Compares a transformers checkpoint, patched and unpatched, on random inputs.

Without one, it checks the installation: some ops and a small model against eager PyTorch.
"""

import argparse
import os
import sys

import torch

from . import _self_check, compare
from ._compare import checkpoint

# The sequences of a batch, and their tokens.
_SIZES = {"cuda": (4, 512), "cpu": (1, 128)}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is no positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fusewise", description=__doc__)
    add = parser.add_argument
    add("checkpoint", nargs="?", metavar="NAME_OR_FOLDER")
    add("--step", choices=checkpoint.STEPS, default="training", help="default: %(default)s")
    add("--batch", type=_positive, help="default: 4 on a GPU, and 1 on a CPU")
    add("--tokens", type=_positive, help="of each sequence; default: 512 and 128")
    add("--device", choices=_SIZES, help="default: the GPU, if there is one")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16 and float32")
    add("--graphs", action="store_true", help="patch with graphs=True")
    add("--fp8", action="store_true", help="patch with fp8=True")
    add("--no-logits", action="store_true", help="patch with keep_logits=False")
    return parser


def _compare(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    name, kind = arguments.checkpoint, arguments.step
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU")
    dtype = arguments.dtype or ("bfloat16" if device == "cuda" else "float32")
    torch.manual_seed(0)
    try:
        model = checkpoint.load(name, device, getattr(torch, dtype))
        (batch, tokens), most = _SIZES[device], checkpoint.most_tokens(model, kind)
        batch, tokens = arguments.batch or batch, arguments.tokens or min(tokens, most or tokens)
        if most and tokens > most:
            raise ValueError(f"--tokens is {tokens}, but it has room for {most}")
        step = checkpoint.step_of(model, kind, batch, tokens)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(2, f"Cannot compare {name}: {error}\n")

    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    sizes = f"{batch} x {tokens} tokens" if model.main_input_name == "input_ids" else f"{batch=}"
    print(f"{type(model).__name__} in {dtype} on {where}: {kind}, {sizes}\n", flush=True)
    options = {"graphs": arguments.graphs, "fp8": arguments.fp8}
    print(compare(model, step, keep_logits=not arguments.no_logits, **options))


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    if arguments.checkpoint is None:
        if argv:
            parser.error("the options need a NAME_OR_FOLDER")
        return _self_check.run()
    try:
        _compare(parser, arguments)
    except torch.OutOfMemoryError:
        parser.exit(1, "The GPU is out of memory. Try a smaller --batch, or --step inference.\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Checks an installation: the error and speed of some ops and a model, against eager PyTorch."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusewise

from ._small_model import SmallModel

Formula = Callable[..., Tensor]
# In ulp. Several roundings of float32 show in a float32 result, and vanish in a bfloat16 one.
ERROR_BOUNDS = {torch.bfloat16: 1, torch.float32: 16}
SMALL = (256, 4096)
ROUNDS, CALLS = 5, 4


class Op(NamedTuple):
    name: str
    fused: Formula
    eager: Formula
    ranks: tuple[int, ...]  # of its inputs: 2 for a matrix, 1 for one value per column


class Trial(NamedTuple):
    dtype: torch.dtype
    layers: int
    width: int
    batch: tuple[int, int]  # sequences, and their length
    bound: float  # of the patched model's difference from eager, most of which is eager's rounding


TRIALS = {
    "cpu": Trial(torch.float32, layers=1, width=256, batch=(2, 128), bound=1e-4),
    # Large enough that the host keeps ahead of the device.
    "cuda": Trial(torch.bfloat16, layers=4, width=2048, batch=(8, 1024), bound=0.05),
}


def _eager_swiglu(x: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return F.silu(a) * b


def _eager_swiglu_oai(x: Tensor) -> Tensor:
    a, b = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return a * torch.sigmoid(1.702 * a) * (b + 1)


def _tanh_form(gelu: Formula) -> Formula:
    return functools.partial(gelu, approximate="tanh")


def _ops() -> list[Op]:
    return [
        Op("silu", fusewise.silu, F.silu, (2,)),
        Op("gelu", fusewise.gelu, F.gelu, (2,)),
        Op("gelu, tanh form", _tanh_form(fusewise.gelu), _tanh_form(F.gelu), (2,)),
        Op("swiglu", fusewise.swiglu, _eager_swiglu, (2,)),
        Op("geglu", fusewise.geglu, lambda a, b: F.gelu(a) * b, (2, 2)),
        Op("swiglu_oai", fusewise.swiglu_oai, _eager_swiglu_oai, (2,)),
        Op("bias_gelu", fusewise.bias_gelu, lambda x, bias: F.gelu(x + bias), (2, 1)),
        Op("addcmul", fusewise.addcmul, torch.addcmul, (2, 2, 1)),
        Op("rms_norm", fusewise.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), (2, 1)),
    ]


def _inputs(op: Op, shape: tuple[int, int], dtype: torch.dtype, device: str) -> list[Tensor]:
    return [torch.randn(shape[-rank:], dtype=dtype, device=device) for rank in op.ranks]


def _train(formula: Formula, inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the gradient of the first input."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = formula(*leaves)
    return result.detach(), torch.autograd.grad(result, leaves, grad)[0]


def _errors(op: Op, dtype: torch.dtype, device: str) -> list[float]:
    """Ours and eager's, against eager in float64."""
    inputs = _inputs(op, SMALL, dtype, device)
    grad = torch.randn_like(op.eager(*inputs))
    exact = _train(op.eager, [x.double() for x in inputs], grad.double())

    def worst(formula: Formula) -> float:
        pairs = zip(_train(formula, inputs, grad), exact, strict=True)
        # Relative to at least 1, since any sum can cancel.
        errors = [((got - want).abs() / want.abs().clamp(min=1)).max() for got, want in pairs]
        return float(torch.stack(errors).max()) / torch.finfo(dtype).eps

    return [worst(op.fused), worst(op.eager)]


def _microseconds(steps: Sequence[Callable[[], object]], device: str) -> list[float]:
    def sample(step: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            step()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / CALLS * 1e6

    # In turns, so that a busy machine slows all alike. The first round warms up, and of the others
    # the fastest is the least disturbed.
    rounds = [[sample(step) for step in steps] for _ in range(1 + ROUNDS)]
    return [min(times[1:]) for times in zip(*rounds, strict=True)]


def _speeds(op: Op, shape: tuple[int, int], dtype: torch.dtype, device: str) -> str:
    inputs = _inputs(op, shape, dtype, device)
    grad = torch.randn_like(op.eager(*inputs))
    forward = [functools.partial(formula, *inputs) for formula in (op.fused, op.eager)]
    both = [functools.partial(_train, formula, inputs, grad) for formula in (op.fused, op.eager)]
    pairs = (_microseconds(steps, device) for steps in (forward, both))
    return "".join(f"{ours:11.0f}{eager:7.0f}{eager / ours:6.1f}x" for ours, eager in pairs)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _table(device: str, title: str, shape: tuple[int, int]) -> bool:
    """Print it, and say whether every error is within its bound."""
    print(f"\n{title}, {shape[0]} x {shape[1]}")
    print(f"{'':25}{'error (ulp)':>17}{'forward (us)':>25}{'with backward (us)':>25}")
    print(f"{'':25}{'fusewise':>10}{'eager':>7}" + f"{'fusewise':>11}{'eager':>7}{'gain':>7}" * 2)
    all_right = True
    for dtype, bound in ERROR_BOUNDS.items():
        for op in _ops():
            ours, eager = _errors(op, dtype, device)
            right = ours <= bound
            all_right &= right
            label = f"{op.name:17}{_name(dtype):8}"
            speeds = _speeds(op, shape, dtype, device)
            print(
                f"{label}{ours:10.2f}{eager:7.2f}{speeds}{'' if right else '  WRONG'}", flush=True
            )
    return all_right


def _model_table(device: str) -> bool:
    """Print it, and say whether the patched model agrees with eager."""
    dtype, layers, width, batch, bound = TRIALS[device]
    with torch.device(device):
        model, ids = SmallModel(layers, width, batch[1]).to(dtype), torch.randint(width, batch)

    def loss(model: nn.Module) -> Tensor:
        return F.cross_entropy(model(ids).flatten(0, 1).float(), ids.roll(-1, 1).flatten())

    inference = fusewise.compare(model, torch.no_grad()(lambda model: model(ids)))
    training = fusewise.compare(model, loss)
    sizes = f"depth {layers}, width {width}, {ids.numel()} tokens, {_name(dtype)}"
    print(f"\nA Llama-like model, {len(training.report.replaced)} modules patched: {sizes}")
    print(f"{'':25}{'difference':>17}{'fusewise':>11}{'eager':>7}{'gain':>7}")

    def show(label: str, ours: float, theirs: float, difference: str = "", mark: str = "") -> None:
        figures = f"{ours:11.2f}{theirs:7.2f}{theirs / ours:6.2f}x"
        print(f"{label:27}{difference:>15}{figures}{mark}", flush=True)

    all_right = True
    for label, found in (("inference", inference), ("training step", training)):
        errors = [*found.errors.values(), *found.gradient_errors.values()]
        right = all(error <= bound for error in errors)
        all_right &= right
        times = 1e3 * found.patched.seconds, 1e3 * found.unpatched.seconds
        difference = f"{max(errors):.1e}"
        show(f"{label} (ms)", *times, difference, "" if right else "  WRONG")
    peaks = training.patched.peak_bytes / 2**30, training.unpatched.peak_bytes / 2**30
    show("its peak memory (GiB)", *peaks)
    return all_right


def _gpu_model_table() -> bool:
    """A GPU that cannot run the model is no failure."""
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        print("\nThe model is left out: this GPU has no bfloat16 matrix products.")
        return True
    try:
        return _model_table("cuda")
    except torch.OutOfMemoryError:
        print("\nThe model is left out: this GPU has too little free memory.")
        return True


def run() -> int:
    """The exit status."""
    torch.manual_seed(0)
    info = fusewise.build_info()
    kernels = f"the CPU and CUDA {info['cuda']}" if info["cuda"] else "the CPU only"
    print(f"fusewise on torch {torch.__version__}, built for {kernels}")

    cpu = f"CPU ({info['cpu_isa']}, threads: {torch.get_num_threads()})"
    all_right = _table("cpu", cpu, SMALL)
    all_right &= _model_table("cpu")
    print("On a CPU, the matrix products take most of a model's time, and stay as they are.")
    if torch.cuda.is_available() and info["cuda"]:
        # Large enough to hide the launches, and small enough for 16 float32 tensors to fit.
        rows = min(16384, torch.cuda.mem_get_info()[0] // (16 * 4 * 8192))
        all_right &= _table("cuda", torch.cuda.get_device_name(), (rows, 8192))
        all_right &= _gpu_model_table()
    elif torch.cuda.is_available():
        print("\nThis build has no kernels for your GPU. Put nvcc on PATH and install it again.")

    print("\nError: the worst of value and gradient against float64; results below 1 count as 1.")
    print("Difference: from eager, relative to its norm; the worst of logits, loss and gradients.")
    print("All errors are within bounds." if all_right else "Some errors are out of bounds.")
    return 0 if all_right else 1

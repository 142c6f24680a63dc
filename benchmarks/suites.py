"""The rows of each suite: a workload at one size, dtype and direction."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from .layouts import LAYOUTS
from .products import PRODUCTS
from .workloads import HEADLINE, WORKLOADS, Size, Workload

DTYPES = ("bfloat16", "float16", "float32")
CPU_SIZE = (256, 4096)
EVERY_WORKLOAD = WORKLOADS | LAYOUTS | PRODUCTS


@dataclass(frozen=True)
class Row:
    suite: str
    name: str
    size: Size
    dtype: str = "bfloat16"
    backward: bool = False  # forward and backward together
    offset: int = 0  # of every input in its storage, in elements

    @property
    def workload(self) -> Workload:
        return EVERY_WORKLOAD[self.name]

    @property
    def shape(self) -> str:
        first = self.workload.inputs(*self.size)[0]
        assert first is not None
        return "x".join(map(str, first.shape)) + (f" offset {self.offset}" if self.offset else "")

    @property
    def dtype_of_x(self) -> str:
        first = self.workload.inputs(*self.size)[0]
        return str(first.dtype).removeprefix("torch.") if first and first.dtype else self.dtype

    @property
    def label(self) -> str:
        direction = "fwd+bwd" if self.backward else "fwd"
        return f"{self.suite} {self.name} {self.shape} {self.dtype_of_x} {direction}"

    def tiny(self) -> "Row":
        rows, width = self.size
        return replace(self, size=(min(rows, 8), width if width % 256 else min(width, 256)))


def _with_backward(row: Row) -> list[Row]:
    return [row, replace(row, backward=True)] if row.workload.differentiable else [row]


def _in_each_dtype(rows: Iterable[Row]) -> Iterator[Row]:
    return (replace(row, dtype=dtype) for dtype, row in itertools.product(DTYPES, rows))


def _large(suite: str, names: Iterable[str]) -> Iterator[Row]:
    rows = (Row(suite, name, WORKLOADS[name].large) for name in names)
    return _in_each_dtype(itertools.chain.from_iterable(map(_with_backward, rows)))


# A workload for each engine and way of reducing.
_ENGINES = (
    "gelu",
    "swiglu, packed",
    "bias_gelu",
    "swiglu to FP8 per row",
    "add_rms_norm",
    "multi_add, weighted",
)


def _awkward() -> Iterator[Row]:
    for name in _ENGINES:
        rows, width = large = WORKLOADS[name].large
        halves = 2 if name.startswith("swiglu") else 1
        narrow = [halves * 768, halves * 2730]
        sizes = [(32, width), (1024, width), *[(rows * width // w // 64 * 64, w) for w in narrow]]
        for size in sizes:
            yield from _with_backward(Row("awkward", name, size))
        yield from _with_backward(Row("awkward", name, large, offset=1))
    for name in ("gelu, channels-last", "bias_act, channels-last"):
        yield from _with_backward(Row("awkward", name, WORKLOADS[name].large))


def _one_token(suite: str) -> Iterator[Row]:
    for name, workload in WORKLOADS.items():
        if not workload.images:
            yield Row(suite, name, (1, workload.large[1]))


def _token() -> Iterator[Row]:
    yield from _one_token("token")
    for name in ("sigmoid_topk", "softmax_topk"):
        yield Row("token", name, (4096, WORKLOADS[name].large[1]))


def _widths() -> Iterator[Row]:
    """Those of real models, less the one that each workload has in `large`."""
    hidden: tuple[int, ...] = (768, 1152, 1536, 2880, 3072, 4096, 5120, 7168)
    widths = dict.fromkeys(("rms_norm", "layer_norm", "add_layer_norm"), hidden)
    widths |= {"layer_norm, DiT": (1152, 1536, 5120), "gated_rms_norm": (64, 4096)}
    widths |= dict.fromkeys(("rope", "rms_norm_rope"), (64, 256))
    for name, chosen in widths.items():
        rows, usual = WORKLOADS[name].large
        for width in (width for width in chosen if width != usual):
            yield from _with_backward(
                Row("widths", name, (rows * usual // width // 128 * 128, width))
            )


def _products() -> Iterator[Row]:
    for name, workload in PRODUCTS.items():
        yield Row("products", name, workload.large, backward=workload.differentiable)


def _cpu(suite: str) -> Iterator[Row]:
    rows, width = CPU_SIZE
    for dtype, (name, workload) in itertools.product(("bfloat16", "float32"), WORKLOADS.items()):
        own_width = workload.large[1] if workload.fixed_width else width
        row = Row(suite, name, (rows * width // own_width, own_width), dtype)
        yield from _with_backward(row) if name in HEADLINE else [row]


def _layouts(suite: str, size: Size) -> Iterator[Row]:
    for dtype, name in itertools.product(("bfloat16", "float32"), LAYOUTS):
        if dtype == "bfloat16" or "round_steps" not in name:
            yield from _with_backward(Row(suite, name, size, dtype))


def _scaling() -> Iterator[Row]:
    for name in _ENGINES:
        rows, width = WORKLOADS[name].large
        yield from _with_backward(Row("scaling", name, (rows // 2, width)))


SUITES: dict[str, Callable[[], Iterator[Row]]] = {
    "headline": lambda: _large("headline", HEADLINE),
    "large": lambda: _large("large", [name for name in WORKLOADS if name not in HEADLINE]),
    "widths": _widths,
    "products": _products,
    "awkward": lambda: _in_each_dtype(_awkward()),
    "token": lambda: _in_each_dtype(_token()),
    "call": lambda: _one_token("call"),
    "scaling": _scaling,
    "layouts": lambda: _layouts("layouts", (4096, 4096)),
    "cpu": lambda: _cpu("cpu"),
    "avx2": lambda: _cpu("avx2"),
    "cpu-layouts": lambda: _layouts("cpu-layouts", CPU_SIZE),
}
CPU_SUITES = ("cpu", "avx2", "cpu-layouts")
LARGE_SUITES = ("headline", "large", "widths")
LAYOUT_SUITES = ("layouts", "cpu-layouts")


def rows_of(suites: Sequence[str]) -> list[Row]:
    # A workload that fixes its own dtype would come once for each dtype.
    rows: dict[str, Row] = {}
    for suite in suites:
        for row in SUITES[suite]():
            rows.setdefault(row.label, row)
    return list(rows.values())

"""The table of cases that drives the tests: every op, with each option that changes its path.

    @each(CASES)
    def test_something(case, device):
        inputs = case.make(device, torch.bfloat16)
        torch.testing.assert_close(case.fused(*inputs), case.eager(*inputs))

Activations come from the extension's own table, so a new one is tested without an edit here.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import pytest
import torch

import fusewise
from fusewise import _C
from support import oracle

HALVES = [torch.float16, torch.bfloat16]
TUNED = [torch.float32, *HALVES]
FLOATS = [*TUNED, torch.float64]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

UNARY_OPS = [name for name, is_op, _ in _C.activations() if is_op] + ["gelu"]
ACTS = [name for name, _, is_act in _C.activations() if is_act]


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


class Draw:
    """Seeded random tensors, with the same values on every device."""

    def __init__(self, device="cpu", dtype=torch.float32, seed=0):
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(seed)

    def _normal(self, shape):
        dtype = torch.float64 if self.dtype == torch.float64 else torch.float32
        return 2 * torch.randn(tuple(shape), generator=self.generator, dtype=dtype)

    def __call__(self, shape, dtype=None):
        return self._normal(shape).to(dtype or self.dtype).to(self.device)

    def positive(self, shape, dtype=None):
        return (self._normal(shape).abs() + 0.25).to(dtype or self.dtype).to(self.device)

    def targets(self, shape, classes, ignore_index):
        """The first counts, and about one in five of the others is ignored."""
        values = torch.randint(max(classes, 1), tuple(shape), generator=self.generator)
        ignored = torch.rand(tuple(shape), generator=self.generator) < 0.2
        ignored.view(-1)[:1] = False
        return torch.where(ignored | (classes == 0), ignore_index, values).to(self.device)

    def integers(self, shape, bound):
        values = torch.randint(-bound, bound, tuple(shape), generator=self.generator)
        return values.to(self.device, torch.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    name: str  # Of the op.
    family: str  # unary, bias, gated, arithmetic, norm, image, rotary, experts, loss, quantised.
    inputs: Callable  # (draw, shape of the first result) -> the positional arguments.
    oracle_formula: Callable  # (*inputs, **settings) -> the results, from oracle.py.
    options: dict = dataclasses.field(default_factory=dict)  # The op's keywords.
    implied: dict = dataclasses.field(default_factory=dict)  # What its name and defaults stand for.
    variant: str = ""
    min_rank: int = 0
    differentiable: bool = True
    has_out: bool = True
    has_out_dtype: bool = True
    by_row: bool = False  # An element's result depends on the rest of its row.
    conditioned: bool = False  # Whether float32 rounds an activation's argument on the way.
    result_dtypes: Callable = lambda dtype: (dtype,)  # From the dtype of the inputs.

    @property
    def id(self):
        options = [f"{key}={dtype_name(value)}" for key, value in self.options.items()]
        return "-".join(filter(None, [self.name, self.variant, *options]))

    @property
    def activation(self):
        """Of a unary case: the name under which its error bounds are."""
        return _gelu_act(self.options) if self.name == "gelu" else self.name

    @property
    def settings(self):
        return self.implied | self.options

    def make(self, device="cpu", dtype=torch.float32, shape=(3, 5, 24), *, seed=0, grad=False):
        """Positional arguments: fresh tensors, and in some cases None or a number."""
        inputs = self.inputs(Draw(device, dtype, seed), tuple(shape))
        for x in float_tensors(inputs):
            x.requires_grad_(grad)
        return inputs

    def fused(self, *inputs, **keywords):
        """Through the Python function."""
        return getattr(fusewise, self.name)(*inputs, **self.options | keywords)

    def op(self, *inputs, **keywords):
        """Through torch.ops."""
        return getattr(torch.ops.fusewise, self.name)(*inputs, **self.options | keywords)

    def reference(self, *inputs, **keywords):
        return getattr(fusewise.reference, self.name)(*inputs, **self.options | keywords)

    def formula(self, *inputs):
        """In the dtype of the inputs."""
        return self.oracle_formula(*inputs, **self.settings)

    def eager(self, *inputs):
        """The formula in float32 or wider, rounded once to the op's result dtypes."""
        dtype = float_tensors(inputs)[0].dtype
        wide = torch.promote_types(dtype, torch.float32)
        widened = [x.to(wide) if is_float(x) else x for x in inputs]
        rounding = {"stored": dtype} if self.family in ("norm", "rotary") else {}
        results = as_tuple(self.oracle_formula(*widened, **self.settings, **rounding))
        rounded = tuple(r.to(t) for r, t in zip(results, self.result_dtypes(dtype), strict=True))
        return rounded if len(rounded) > 1 else rounded[0]


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def float_tensors(values):
    return [x for x in values if is_float(x)]


def is_target(x):
    """The loss's has one dimension less than its logits."""
    return getattr(x, "dtype", None) == torch.int64


def has_rows(x):
    """Of a case made with three dimensions: whether this input is split by batch."""
    return getattr(x, "ndim", 0) >= 3 or is_target(x)


def each(cases):
    """Parametrises a test's `case`."""
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def each_dtype(dtypes=TUNED, name="dtype"):
    return pytest.mark.parametrize(name, dtypes, ids=dtype_name)


both_implementations = pytest.mark.parametrize(
    "module", [fusewise, fusewise.reference], ids=["fused", "reference"]
)


def _wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def _gelu_act(options):
    return "gelu_tanh" if options.get("approximate") == "tanh" else "gelu"


def unary(name, **options):
    def inputs(draw, shape):
        return (draw.positive(shape) if name in ("sqrt", "log") else draw(shape),)

    def oracle_formula(x, **settings):
        return oracle.activation(name, **settings)(x)

    return Case(name, "unary", inputs, oracle_formula, options)


def biased(name, **options):
    dim = options.get("dim", -1)

    def inputs(draw, shape):
        return draw(shape), draw([shape[dim]])

    implied = {"act": "swish" if name == "bias_swish" else _gelu_act(options)}
    return Case(name, "bias", inputs, oracle.bias_act, options, implied, min_rank=_rank_for(dim))


def _rank_for(dim):
    return dim + 1 if dim >= 0 else -dim


def gate_inputs(form, dim, draw, shape):
    """`form` is "packed", "bias" (packed too), "up", or "broadcast" (up is one row)."""
    if form in ("up", "broadcast"):
        return draw(shape), draw(shape if form == "up" else shape[-1:])
    packed = list(shape)
    packed[dim] *= 2
    return (draw(packed), None, draw([packed[dim]])) if form == "bias" else (draw(packed),)


def gated(name, form="packed", **options):
    packed = form in ("packed", "bias")
    oai = {"beta": options.get("alpha", 1.702), "limit": 7.0, "offset": 1.0, "interleaved": packed}
    implied = {
        "gated_act": {"act": "silu"},
        "swiglu": {"act": "silu"},
        "reglu": {"act": "relu"},
        "geglu": {"act": _gelu_act(options)},
        "swiglu_oai": {"act": "swish", **oai},
    }[name]
    dim = options.get("dim", -1)
    inputs = functools.partial(gate_inputs, form, dim)
    rank = _rank_for(dim) if packed else 0
    return Case(name, "gated", inputs, oracle.gated_act, options, implied, form, rank)


def arithmetic(name, form="", **options):
    """`form` says what the last operand is, or with "number_first" the first."""

    def inputs(draw, shape):
        last = {"broadcast": shape[-1:], "per_row": (*shape[:-1], 1)[: len(shape)], "0d": ()}
        operands = [draw(shape) for _ in range(2 if name in ("addcmul", "add3") else 1)]
        operands.append((draw.positive if name == "div" else draw)(last.get(form, shape)))
        if form.startswith("number"):
            operands[0 if form == "number_first" else 1] = 2.5
        return tuple(operands)

    oracle_formula = getattr(oracle if name in ("addcmul", "add3") else torch, name)
    return Case(name, "arithmetic", inputs, oracle_formula, options, variant=form)


def norm(name, form="", **options):
    def inputs(draw, shape):
        dtype = _wide(draw.dtype) if form == "float32_weight" else None
        x, weight = draw(shape), None if form == "no_weight" else draw(shape[-1:], dtype)
        if name == "rms_norm":
            return x, weight
        residual = draw(shape[-1:] if form == "broadcast" else shape)
        return (x, residual, weight, draw(shape)) if form == "three" else (x, residual, weight)

    count = 1 if name == "rms_norm" else 2
    flags = {"min_rank": 1, "by_row": True, "result_dtypes": lambda dtype: (dtype,) * count}
    return Case(name, "norm", inputs, getattr(oracle, name), options, variant=form, **flags)


def _by_row(name, family, inputs, options, form, results=1, **fields):
    fields |= {"min_rank": 1, "by_row": True, "result_dtypes": lambda dtype: (dtype,) * results}
    return Case(name, family, inputs, getattr(oracle, name), options, variant=form, **fields)


def _following(kind, shape):
    """The shape of an operand that broadcasts to `shape`."""
    *rows, width = shape
    return {
        "column": [width],
        "sample": [*rows[:1], *[1] * len(rows[1:]), width],
        "position": [*rows[-1:], width],
        "full": shape,
        "row": [*rows, 1],
    }[kind]


def layer_norm(name, form="", kind="sample", **options):
    """`form` names the inputs beside the data, and "float32" widens them. `kind` is the shape of
    gate, scale and shift."""
    given = set(form.split("-"))
    adds = name == "add_layer_norm"

    def inputs(draw, shape):
        dtype = _wide(draw.dtype) if "float32" in given else None
        data = [draw(shape) for _ in range(1 + adds)]
        shapes = dict.fromkeys(["weight", "bias"], shape[-1:])
        shapes |= dict.fromkeys(["gate"] * adds + ["scale", "shift"], _following(kind, shape))
        return *data, *(draw(size, dtype) if key in given else None for key, size in shapes.items())

    modulated = given & {"gate", "scale", "shift"}
    return _by_row(name, "norm", inputs, options, f"{form}-{kind}" if modulated else form, 1 + adds)


def gated_norm(form="", **options):
    def inputs(draw, shape):
        return draw(shape), draw(shape), None if form == "no_weight" else draw(shape[-1:])

    fields = {"implied": {"act": "silu"}, "conditioned": True}
    return _by_row("gated_rms_norm", "norm", inputs, options, form, **fields)


def image_norm(name, form="", **options):
    """`form` names the inputs beside x."""
    given = set(form.split("-"))

    def inputs(draw, shape):
        channels = [shape[1], *[1] * len(shape[2:])]
        shapes = dict.fromkeys(["weight", "bias"], shape[1:2])
        if name == "group_norm":
            shapes |= {"addend": channels} | dict.fromkeys(
                ["scale", "shift"], (shape[0], *channels)
            )
        groups = [math.gcd(shape[1], 20)] if name == "group_norm" else []
        return (
            draw(shape),
            *groups,
            *(draw(s) if key in given else None for key, s in shapes.items()),
        )

    flags = {"min_rank": 2, "has_out": False, "conditioned": True}
    return Case(name, "image", inputs, getattr(oracle, name), options, variant=form, **flags)


def rotary(name, form="", kind="position", **options):
    """`form` may have "partial", "float32" (for cos and sin) and "no_weight"."""

    def inputs(draw, shape):
        columns = shape[-1] // (4 if "partial" in form else 2) * 2
        dtype = _wide(draw.dtype) if "float32" in form else None
        angles = [draw(_following(kind, (*shape[:-1], columns)), dtype) / 2 for _ in range(2)]
        weighted = name == "rms_norm_rope" and "no_weight" not in form
        return draw(shape), *angles, *([draw(shape[-1:])] if weighted else [])

    return _by_row(name, "rotary", inputs, options, "-".join(filter(None, [form, kind])))


class WeightedCase(Case):
    """Its `class_weight` is no input, since it is a keyword and has no gradient."""

    def _with_weight(self, logits):
        return {"class_weight": class_weights(logits.shape[-1], logits.device)}

    def fused(self, *inputs, **keywords):
        return super().fused(*inputs, **self._with_weight(inputs[0]) | keywords)

    def reference(self, *inputs, **keywords):
        return super().reference(*inputs, **self._with_weight(inputs[0]) | keywords)

    def formula(self, *inputs):
        return self.oracle_formula(*inputs, **self.settings, **self._with_weight(inputs[0]))


def class_weights(classes, device="cpu"):
    """Exact in every dtype."""
    return (torch.arange(classes, device=device) * 5 % 7 + 1) / 4


def loss(name="cross_entropy", weighted=False, **options):
    ranks = name == "cross_entropy_argmax"

    def inputs(draw, shape):
        *rows, classes = *shape[:-1], max(shape[-1], int(ranks))
        return draw((*rows, classes)), draw.targets(
            rows, classes, options.get("ignore_index", -100)
        )

    flags = {"min_rank": 1, "has_out": False, "has_out_dtype": False, "by_row": True}
    flags |= {"conditioned": True, "variant": "weighted" * weighted}
    flags |= {"result_dtypes": lambda dtype: (_wide(dtype), *[torch.int64] * ranks)}
    cls = WeightedCase if weighted else Case
    return cls(name, "loss", inputs, getattr(oracle, name), options, **flags)


def experts(name, inputs, **fields):
    flags = {"min_rank": 1, "has_out": False, "has_out_dtype": False}
    return Case(name, "experts", inputs, getattr(oracle, name), **flags, **fields)


def multi_add(form, count=3):
    def inputs(draw, shape):
        x = draw((*shape[:-1], count, shape[-1]))
        dtype = _wide(draw.dtype) if form == "float32_weights" else None
        return (x, draw(x.shape[:-1], dtype)) if form else (x,)

    return experts("multi_add", inputs, variant=form)


def normalize_sum(**options):
    def inputs(draw, shape):
        return (draw(shape) if options.get("sigmoid") else draw.positive(shape),)

    return experts("normalize_sum", inputs, options=options, by_row=True)


def router(form, name="sigmoid_topk", **options):
    """`shape` is that of the logits, with the nearest number of experts that the options allow."""
    groups = options.get("groups", 1)
    smallest_group = -(-options["k"] // options.get("top_groups", 1))

    def inputs(draw, shape):
        count = groups * max(min(shape[-1], 1024) // groups, smallest_group)
        logits = draw((*shape[:-1], count))
        return (logits, draw([count], _wide(draw.dtype)) / 8) if form else (logits,)

    fields = {"by_row": True, "result_dtypes": lambda dtype: (_wide(dtype), torch.int64)}
    return experts(name, inputs, options=options, variant=form, **fields)


def quantised(name, form="", **options):
    """`form` names the inputs beside x, with "int32" for an int32 x and its dequant_scale."""
    given = set(form.split("-"))

    def inputs(draw, shape):
        *rows, width = shape
        columns = 2 * width if options.get("gated") and "up" not in given else width
        x = draw.integers((*rows, columns), 2**16) if "int32" in given else draw((*rows, columns))
        makers = {
            "up": lambda: draw(shape),
            "bias": lambda: draw([columns]),
            "int32": lambda: draw.positive([columns], torch.float32) / 2**15,
            "row_scale": lambda: draw.positive((*rows, 1), torch.float32),
            "shift": lambda: draw([width]),
            "smooth": lambda: draw([width]),
            "scale": lambda: torch.full([1], 0.07, device=draw.device),
        }
        rest = [make() if key in given else None for key, make in makers.items()]
        while rest and rest[-1] is None:
            rest.pop()
        return x, *rest

    def result_dtypes(dtype):
        if name == "act_quant":
            return options.get("out_dtype", E4M3), torch.float32
        return (options.get("out_dtype", dtype),)

    dynamic = name == "act_quant"
    return Case(
        name,
        "quantised",
        inputs,
        getattr(oracle, name),
        options,
        implied={"out_dtype": E4M3} if dynamic else {},
        variant=form,
        min_rank=1,
        differentiable=False,
        has_out=not dynamic,
        has_out_dtype=False,
        by_row=dynamic,
        conditioned=True,
        result_dtypes=result_dtypes,
    )


UNARY = [
    *[unary(name) for name in UNARY_OPS],
    unary("gelu", approximate="tanh"),
    unary("leaky_relu", negative_slope=0.3),
    unary("elu", alpha=0.6),
    unary("swish", beta=0.7),
]

BIASED = [
    *[biased("bias_act", act=act) for act in ACTS],
    biased("bias_act", act="swish", beta=1.5, dim=1),
    biased("bias_act", act="silu", round_steps=True),
    biased("bias_gelu"),
    biased("bias_gelu", approximate="tanh"),
    biased("bias_swish", beta=0.7),
]

GATED = [
    *[gated("gated_act", act=act) for act in ACTS],
    gated("gated_act", "bias", act="swish", beta=1.5, swap=True, dim=1),
    gated("gated_act", "bias", act="gelu", interleaved=True, swap=True),
    gated("gated_act", "up", limit=1.5, offset=0.5, swap=True),
    gated("gated_act", "broadcast", act="gelu_tanh", limit=1.5, limit_after=True),
    gated("gated_act", "up", act="gelu", offset=0.5, round_steps=True),
    gated("swiglu"),
    gated("swiglu", "up"),
    gated("reglu", "up"),
    gated("geglu"),
    gated("geglu", "up", approximate="tanh"),
    gated("swiglu_oai", "bias"),
    gated("swiglu_oai", interleaved=False, alpha=1.2, limit=2.0),
    gated("swiglu_oai", "up"),
]

ARITHMETIC = [
    *[
        arithmetic(name, form)
        for name in ("add", "sub", "mul", "div", "maximum", "minimum")
        for form in ("", "broadcast")
    ],
    *[
        arithmetic(name, form)
        for name in ("add", "sub", "mul", "div")
        for form in ("number", "number_first")
    ],
    arithmetic("mul", "per_row"),
    arithmetic("div", "0d"),
    arithmetic("add3"),
    arithmetic("add3", "broadcast"),
    arithmetic("addcmul"),
    arithmetic("addcmul", "broadcast", value=-0.3),
]

NORMS = [
    norm("rms_norm"),
    norm("rms_norm", "no_weight", eps=0.5),
    norm("rms_norm", "float32_weight", weight_offset=1.0),
    norm("rms_norm", round_before_weight=True),
    norm("add_rms_norm"),
    norm("add_rms_norm", "no_weight"),
    norm("add_rms_norm", "three", weight_offset=1.0, round_before_weight=True),
    norm("add_rms_norm", "broadcast"),
    layer_norm("layer_norm", "weight-bias"),
    layer_norm("layer_norm", eps=0.5),
    layer_norm("layer_norm", "float32-scale-shift"),
    layer_norm("layer_norm", "scale-shift", "full"),
    layer_norm("layer_norm", "weight-bias-scale-shift", "position"),
    layer_norm("layer_norm", "shift", "row"),
    layer_norm("add_layer_norm", "weight-bias-gate", "column"),
    layer_norm("add_layer_norm", "weight"),
    layer_norm("add_layer_norm", "float32-gate-scale-shift"),
    layer_norm("add_layer_norm", "bias-scale"),
    gated_norm(),
    gated_norm(act="sigmoid", round_before_weight=True),
    gated_norm(gate_first=True),
    gated_norm("no_weight", act="sigmoid", gate_first=True, eps=0.5),
]

IMAGES = [
    image_norm("group_norm", "weight-bias", act="silu"),
    image_norm("group_norm", eps=0.5),
    image_norm("group_norm", "weight-bias-addend-scale-shift", act="gelu"),
    image_norm("channel_rms_norm", "weight-bias", act="swish", beta=0.7),
    image_norm("channel_rms_norm", eps=0.5),
]

ROTARY = [
    rotary("rope"),
    rotary("rope", "float32", "sample", interleaved=True),
    rotary("rope", "partial", "full"),
    rotary("rms_norm_rope"),
    rotary("rms_norm_rope", "partial-float32", weight_offset=1.0, round_before_weight=True),
    rotary("rms_norm_rope", "partial-no_weight", interleaved=True),
]

LOSSES = [
    loss(reduction="none"),
    loss(reduction="none", softcap=3.0, label_smoothing=0.1, ignore_index=1),
    loss(reduction="none", z_loss=0.05),
    loss("cross_entropy_argmax", reduction="none", softcap=3.0, z_loss=0.05),
]
WEIGHTED_LOSSES = [
    loss(weighted=True, reduction="none"),
    loss(weighted=True, reduction="none", label_smoothing=0.3, softcap=3.0, ignore_index=1),
]
# Their result is one number, so the tests that follow rows or layouts leave them out.
REDUCED_LOSSES = [loss(), loss(reduction="sum", label_smoothing=0.2), loss(softcap=30.0)]
REDUCED_LOSSES += [
    loss(weighted=True),
    loss(weighted=True, label_smoothing=0.2, z_loss=0.05),
    loss(weighted=True, reduction="sum", z_loss=0.05),
]

EXPERTS = [
    experts(
        "biased_sigmoid",
        lambda draw, shape: (draw(shape), draw(shape[-1:])),
        result_dtypes=lambda dtype: (_wide(dtype),) * 2,
    ),
    multi_add("weights"),
    multi_add("float32_weights", 8),
    multi_add(""),
    normalize_sum(),
    normalize_sum(sigmoid=True, eps=0.25, scale=2.5),
    router("bias", k=3, groups=4, top_groups=2, scale=2.5),
    router("", k=2, normalize=False),
    router("", "softmax_topk", k=3, scale=2.5),
    router("", "softmax_topk", k=2, normalize=False),
]

QUANTISED = [
    quantised("scaled_act", "bias-shift-smooth-scale", act="gelu", out_dtype=torch.int8),
    quantised("scaled_act", "up-scale", act="silu", out_dtype=E4M3),
    quantised("scaled_act", "scale", act="relu2", gated=True, swap=True, out_dtype=E5M2),
    quantised(
        "scaled_act",
        "bias-smooth",
        act="swish",
        beta=1.702,
        gated=True,
        interleaved=True,
        limit=2.0,
        offset=1.0,
    ),
    quantised("scaled_act", "int32-row_scale-bias", out_dtype=torch.bfloat16),
    quantised(
        "scaled_act",
        "int32-bias-scale",
        act="silu",
        gated=True,
        out_dtype=torch.int8,
        rounding="away",
        qmin=-128,
        qmax=90,
    ),
    quantised("act_quant", "", act="silu", gated=True),
    quantised("act_quant", "up", act="gelu_tanh", group_size=128, pow2_scale=True),
    quantised("act_quant", "", out_dtype=E5M2, group_size=32),
    quantised("act_quant", "int32-row_scale-bias", act="relu", out_dtype=torch.int8),
    quantised(
        "act_quant",
        "bias",
        act="silu",
        gated=True,
        interleaved=True,
        limit=1.5,
        limit_after=True,
        out_dtype=torch.int8,
        group_size=64,
    ),
]

ELEMENTWISE = [*UNARY, *BIASED, *GATED, *ARITHMETIC]
CASES = [*ELEMENTWISE, *NORMS, *IMAGES, *ROTARY, *EXPERTS, *LOSSES, *QUANTISED]
ROUNDING_ONCE = [case for case in CASES if "round_steps" not in case.options]
DIFFERENTIABLE = [case for case in CASES if case.differentiable]
WITH_OUT = [case for case in CASES if case.has_out]
# For costly tests: the first case of each op.
ONE_PER_OP = list({case.name: case for case in reversed(CASES)}.values())[::-1]

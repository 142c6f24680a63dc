"""What is measured: each op with typical options and inputs, at any number of rows."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusewise import _C

from . import eager
from .inputs import Input

Inputs = Callable[[int, int], list[Input | None]]
Size = tuple[int, int]

MLP, PACKED_MLP, RESIDUAL, ROUTER = (8192, 14336), (8192, 28672), (16384, 4096), (524288, 256)
POSITIVE = (0.5, 2.0)
FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Workload:
    name: str
    op: str
    eager: Callable[..., Any]
    inputs: Inputs  # the op's positional arguments, for some rows and a width of the first one
    large: Size = MLP
    options: Mapping[str, Any] = field(default_factory=dict)
    differentiable: bool = True
    flat: bool = False  # its derivative is 0, so backward reads nothing
    fixed_width: bool = False  # the width is part of the workload, as a count of experts is
    ties: bool = False  # its gradient depends on how ties are broken, which torch leaves open
    images: bool = False
    after_x: tuple[Any, ...] = ()  # options that come between its tensors
    two_passes: bool = False  # each pass reads x, and in backward the incoming gradient
    shorthand: bool = False  # or an activation: these have the tighter target for a call


def _plain(count: int = 1, **spec: Any) -> Inputs:
    return lambda rows, width: [Input((rows, width), **spec)] * count


def _with_bias(rows: int, width: int) -> list[Input | None]:
    return [Input((rows, width)), Input((width,))]


def _activations() -> Iterator[Workload]:
    for name, is_op, _ in _C.activations():
        if is_op:
            flat = name in ("sign", "step")
            between = POSITIVE if name in ("sqrt", "log") else None
            inputs = _plain(between=between, reread=not flat and name != "neg")
            workload = Workload(name, name, eager.activation(name), inputs, shorthand=True)
            # Eager's step has no backward to compare with.
            yield replace(workload, flat=flat, differentiable=name != "step")
    gelu = Workload("gelu", "gelu", eager.activation("gelu"), _plain(), shorthand=True)
    yield gelu
    tanh = {"approximate": "tanh"}
    yield replace(gelu, name="gelu tanh", eager=eager.activation("gelu_tanh"), options=tanh)


def _gated() -> Iterator[Workload]:
    for name, op, act, options in (
        ("swiglu", "swiglu", "silu", {}),
        ("geglu", "geglu", "gelu", {}),
        ("geglu tanh", "geglu", "gelu_tanh", {"approximate": "tanh"}),
        ("reglu", "reglu", "relu", {}),
    ):
        unit = functools.partial(
            Workload, op=op, eager=eager.gated(act), options=options, shorthand=True
        )
        yield unit(f"{name}, packed", inputs=_plain(), large=PACKED_MLP)
        yield unit(f"{name}, two tensors", inputs=_plain(2))
    oai = "swiglu_oai, interleaved"
    yield Workload(oai, "swiglu_oai", eager.swiglu_oai, _plain(), (32768, 5760), shorthand=True)

    def packed_bias(rows: int, width: int) -> list[Input | None]:
        return [Input((rows, width)), None, Input((width,))]

    yield Workload("gated_act, bias", "gated_act", eager.gated("silu"), packed_bias, PACKED_MLP)
    # The others have a shorthand above, or share its kernel.
    for act, _, is_act in _C.activations():
        if is_act and act not in ("silu", "swish", "gelu", "gelu_tanh", "relu"):
            name, options = f"gated_act, {act}", {"act": act}
            yield Workload(name, "gated_act", eager.gated(act), _plain(), PACKED_MLP, options)


def _images(channels_last: bool) -> Inputs:
    def inputs(pixels: int, channels: int) -> list[Input | None]:
        side = min(56, math.isqrt(pixels))
        shape = (pixels // side**2, channels, side, side)
        return [Input(shape, channels_last=channels_last), Input((channels,))]

    return inputs


def _biased() -> Iterator[Workload]:
    yield Workload("bias_gelu", "bias_gelu", eager.biased("gelu"), _with_bias, shorthand=True)
    yield Workload("bias_swish", "bias_swish", eager.biased("silu"), _with_bias, shorthand=True)
    yield Workload(
        "bias_act, relu", "bias_act", eager.biased("relu"), _with_bias, MLP, {"act": "relu"}
    )

    image = functools.partial(Workload, large=(128 * 56 * 56, 256), fixed_width=True, images=True)
    formula, options = eager.biased("silu", channels=True), {"act": "silu", "dim": 1}
    nchw, nhwc = _images(channels_last=False), _images(channels_last=True)
    yield image("bias_act, NCHW", "bias_act", formula, nchw, options=options)
    yield image("bias_act, channels-last", "bias_act", formula, nhwc, options=options)
    yield image(
        "gelu, channels-last", "gelu", eager.activation("gelu"), lambda *size: nhwc(*size)[:1]
    )


def _image_norms() -> Iterator[Workload]:
    norm = functools.partial(
        Workload, large=(1024**2, 128), options={"act": "silu"}, fixed_width=True, images=True
    )

    def inputs(is_last: bool, vectors: int) -> Inputs:
        def one_image(pixels: int, channels: int) -> list[Input | None]:
            shape = (1, channels, *[math.isqrt(pixels)] * 2)
            return [Input(shape, channels_last=is_last), *[Input((channels,))] * vectors]

        return one_image

    for layout, is_last in (("NCHW", False), ("channels-last", True)):
        name, op = f"group_norm, {layout}", "group_norm"
        yield norm(name, op, eager.group_norm, inputs(is_last, 2), after_x=(32,), two_passes=True)
    op = "channel_rms_norm"
    yield norm(op, op, eager.channel_rms_norm, inputs(False, 1), two_passes=True)


def _addend(shape: tuple[int, ...]) -> Input:
    return Input(shape, reread=False, own_gradient=False)


def _modulated(**gate: Any) -> Inputs:
    """A diffusion transformer's residual + branch · gate, with a gate for each sample."""

    def inputs(rows: int, width: int) -> list[Input | None]:
        batch = min(4, rows)
        shape = (batch, rows // batch, width)
        return [_addend(shape), Input(shape), Input((batch, 1, width), **gate)]

    return inputs


def _arithmetic() -> Iterator[Workload]:
    def like_torch(name: str, inputs: Inputs, large: Size = MLP) -> Workload:
        op = name.partition(",")[0]
        return Workload(name, op, getattr(torch, op), inputs, large)

    yield like_torch("add", lambda *size: [_addend(size)] * 2)
    yield Workload("add3", "add3", lambda a, b, c: a + (b + c), lambda *size: [_addend(size)] * 3)
    yield like_torch("sub", lambda *size: [_addend(size), Input(size, reread=False)])
    yield like_torch("div", lambda *size: [Input(size), Input(size, between=POSITIVE)])
    for name in ("mul", "maximum", "minimum"):
        yield like_torch(name, _plain(2))
    yield like_torch("addcmul", lambda *size: [_addend(size), Input(size), Input(size)])
    yield like_torch("mul, LayerScale", _with_bias, RESIDUAL)
    yield like_torch("mul, row factor", lambda n, d: [Input((n, d)), Input((n, 1))], RESIDUAL)
    diffusion = (32768, 3072)
    yield like_torch("addcmul, broadcast", _modulated(), diffusion)
    yield like_torch("addcmul, DiT gate", _modulated(chunk_of=6), diffusion)
    yield like_torch(
        "addcmul, float32 DiT gate", _modulated(chunk_of=6, dtype=torch.float32), diffusion
    )
    widen = {"out_dtype": torch.float32}
    yield Workload(
        "mul, to float32", "mul", lambda a, b: a.float() * b.float(), _plain(2), MLP, widen
    )


def _quantised() -> Iterator[Workload]:
    workload = functools.partial(Workload, differentiable=False)
    swiglu = {"act": "silu", "gated": True}
    for name, dtype, group in (
        ("FP8 per row", FP8, None),
        ("FP8 per 128", FP8, 128),
        ("int8 per row", torch.int8, None),
    ):
        formula = eager.swiglu_quant(dtype, group)
        options = {**swiglu, "out_dtype": dtype, "group_size": group}
        yield workload(f"swiglu to {name}", "act_quant", formula, _plain(), PACKED_MLP, options)

    scale = Input((1,), torch.float32, (0.02, 0.03))

    def static(rows: int, width: int) -> list[Input | None]:
        return [Input((rows, width)), *[None] * 6, scale]

    options = {**swiglu, "out_dtype": FP8}
    yield workload(
        "swiglu to FP8, static", "scaled_act", eager.swiglu_to_fp8, static, PACKED_MLP, options
    )

    def accumulator(halves: int) -> Inputs:
        def inputs(rows: int, width: int) -> list[Input | None]:
            x = Input((rows, width), torch.int32, (-20000, 20000))
            before = functools.partial(Input, (width,), torch.float32)
            after = functools.partial(Input, (width // halves,), torch.float32)
            return [x, None, before(), before((5e-5, 2e-4)), None, after(), after(POSITIVE), scale]

        return inputs

    for name, act, gate, halves, large in (
        ("int32 to int8", eager.activation("identity"), {}, 1, MLP),
        ("int32, gelu, to int8", eager.activation("gelu"), {"act": "gelu"}, 1, MLP),
        ("int32, swiglu, to int8", eager.gated("silu"), swiglu, 2, PACKED_MLP),
    ):
        options = {**gate, "out_dtype": torch.int8}
        yield workload(
            name, "scaled_act", eager.int32_to_int8(act), accumulator(halves), large, options
        )


def _norms() -> Iterator[Workload]:
    yield Workload("rms_norm", "rms_norm", eager.rms_norm, _with_bias, RESIDUAL)
    yield Workload(
        "rms_norm, wide", "rms_norm", eager.rms_norm, _with_bias, (8192, 8192), fixed_width=True
    )
    yield Workload(
        "rms_norm, heads", "rms_norm", eager.rms_norm, _with_bias, (524288, 128), fixed_width=True
    )

    # Backward reads the sum and writes one gradient for all addends: x stands for both.
    def two(rows: int, width: int) -> list[Input | None]:
        return [Input((rows, width)), _addend((rows, width)), Input((width,))]

    def three(rows: int, width: int) -> list[Input | None]:
        return [*two(rows, width), _addend((rows, width))]

    for name, inputs in (("add_rms_norm", two), ("add_rms_norm, three addends", three)):
        yield Workload(name, "add_rms_norm", eager.add_rms_norm, inputs, RESIDUAL)


def _layer_norms() -> Iterator[Workload]:
    def affine(rows: int, width: int) -> list[Input | None]:
        return [Input((rows, width)), Input((width,)), Input((width,))]

    def added(rows: int, width: int) -> list[Input | None]:
        x, *parameters = affine(rows, width)
        return [x, _addend((rows, width)), *parameters]

    def modulated(rows: int, width: int) -> list[Input | None]:
        _, x, chunk = _modulated(chunk_of=6)(rows, width)
        return [x, None, None, chunk, chunk]

    # The gate's gradient needs x, and the norm's needs the sum, which the residual stands for.
    def gated(rows: int, width: int) -> list[Input | None]:
        _, x, chunk = _modulated(chunk_of=6)(rows, width)
        return [x, x, None, None, chunk, chunk, chunk]

    diffusion = (32768, 3072)
    for op, formula, plain, of_a_dit in (
        ("layer_norm", eager.layer_norm, affine, modulated),
        ("add_layer_norm", eager.add_layer_norm, added, gated),
    ):
        yield Workload(op, op, formula, plain, RESIDUAL)
        yield Workload(f"{op}, DiT", op, formula, of_a_dit, diffusion)


def _heads() -> Iterator[Workload]:
    """The ops on attention heads: [B, H, S, D] views of [B, S, H, D] memory."""

    def rotated(reread: bool) -> Inputs:
        def inputs(rows: int, width: int) -> list[Input | None]:
            tokens = max(rows // 32, 1)
            batch = min(4, tokens)
            shape = (batch, tokens // batch, 32, width)
            angles = Input((1, 1, shape[1], width), between=(-1, 1), trained=False)
            return [Input(shape, view=lambda x: x.transpose(1, 2), reread=reread), angles, angles]

        return inputs

    def normed(rows: int, width: int) -> list[Input | None]:
        return [*rotated(reread=True)(rows, width), Input((width,))]

    def gated(rows: int, width: int) -> list[Input | None]:
        return [Input((rows, width)), Input((rows, width)), Input((width,))]

    for op, inputs in (
        ("rope", rotated(False)),
        ("rms_norm_rope", normed),
        ("gated_rms_norm", gated),
    ):
        yield Workload(op, op, getattr(eager, op), inputs, (524288, 128), fixed_width=True)


def targets(rows: int, classes: int) -> Input:
    return Input((rows,), torch.int64, (0, classes), trained=False)


def _losses() -> Iterator[Workload]:
    def inputs(rows: int, classes: int) -> list[Input | None]:
        return [Input((rows, classes)), targets(rows, classes)]

    for name, large in ("cross_entropy", (4096, 128256)), ("cross_entropy, GPT-2", (8192, 50257)):
        yield Workload(name, "cross_entropy", eager.cross_entropy, inputs, large, fixed_width=True)
    name = "cross_entropy_argmax"
    yield Workload(name, name, eager.cross_entropy_argmax, inputs, (4096, 128256), fixed_width=True)


def _experts() -> Iterator[Workload]:
    # The gradient of a plain sum is a broadcast view of the incoming one.
    def unweighted(rows: int, width: int) -> list[Input | None]:
        return [_addend((rows, 8, width))]

    def weighted(rows: int, width: int) -> list[Input | None]:
        return [Input((rows, 8, width)), Input((rows, 8), between=(0, 1))]

    for name, inputs in (("multi_add", unweighted), ("multi_add, weighted", weighted)):
        yield Workload(name, "multi_add", eager.multi_add, inputs, (8192, 4096))

    # The bias is not trained by gradient, and backward needs only the logits that won.
    def logits(reread: bool) -> Inputs:
        return lambda rows, experts: [
            Input((rows, experts), reread=reread),
            Input((experts,), torch.float32, (-0.1, 0.1), trained=False, reread=False),
        ]

    router = functools.partial(Workload, large=ROUTER, fixed_width=True)
    positive = _plain(between=POSITIVE)
    yield router("biased_sigmoid", "biased_sigmoid", eager.biased_sigmoid, logits(True))
    yield router("normalize_sum", "normalize_sum", eager.normalize_sum, positive)
    yield router(
        "normalize_sum, top 8", "normalize_sum", eager.normalize_sum, positive, large=(2**23, 8)
    )
    yield router(
        "sigmoid_topk", "sigmoid_topk", eager.sigmoid_topk, logits(False), options=eager.ROUTER
    )
    softmax: dict[str, Any] = {
        "large": (1048576, 128),
        "ties": True,
        "options": {"k": eager.ROUTER["k"]},
    }
    yield router(
        "softmax_topk", "softmax_topk", eager.softmax_topk, _plain(reread=False), **softmax
    )


_ELEMENTWISE = (_activations, _gated, _biased, _arithmetic, _quantised)
_BY_ROW = (_norms, _layer_norms, _image_norms, _heads, _experts, _losses)
WORKLOADS = {workload.name: workload for family in _ELEMENTWISE + _BY_ROW for workload in family()}

HEADLINE = (
    "gelu",
    "swiglu, packed",
    "swiglu, two tensors",
    "geglu, two tensors",
    "swiglu_oai, interleaved",
    "bias_gelu",
    "addcmul, broadcast",
    "swiglu to FP8 per row",
    "swiglu to FP8 per 128",
    "add_rms_norm, three addends",
    "multi_add, weighted",
)

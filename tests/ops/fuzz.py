"""A seeded differential fuzzer over op, options, dtypes, shape, strides, offset and special values.

    PYTHONPATH=tests python tests/ops/fuzz.py --cases 100000 --device cuda --jobs 14
    PYTHONPATH=tests python tests/ops/fuzz.py --first 4711 --cases 1     # One case again.

A case's number and device decide all about it. Its results and gradients are held to the float64
oracle, or with infinities and NaN among its inputs to `fusewise.reference`. Its results must have
the same bits in a random layout as in a dense one, and in an `out` that lies between guard bytes.

Every eighth case is of a function that holds matrix products. Those get finite inputs only, are
held to the oracle, and on CUDA run both with and without the epilogue.
"""

import argparse
import dataclasses
import math
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch

from support import op_table as table
from support import oracle, products
from support.backends import BACKENDS, DEVICES, using
from support.bounds import FLUSHED_BELOW, assert_none, assert_same_bits
from support.dice import Dice as PlainDice
from support.epilogue_checks import forced
from support.expectations import check_gradients, check_results, draw_grads, gradients_of
from support.layouts import assert_guards_intact, guarded, strides_for
from support.op_table import as_tuple, float_tensors, is_float

FINITE = [0.0, -0.0, 1.0, -1.0, 1.5, -1.5, 3.0, -3.0, 6.0, 7.0, 20.0, -20.0, 1e-3, -1e-4]
NON_FINITE = [math.inf, -math.inf, math.nan]
CASES_A_BATCH = 250
CASES_A_PRODUCT = 8
# Only tensors of more than 2¹⁶ elements reach the widest forward kernels on CUDA.
LARGE_SHARE = {"cpu": 0.01, "cuda": 0.06}
DTYPES = [*table.TUNED * 3, torch.float64]
# cuBLASLt's GELU has a coarse tanh, which shows where 1 + tanh cancels. Relative to its argument.
CUBLAS_GELU_ERROR = 2.0**-10


class Dice(PlainDice):
    def some(self, **choices):
        """Each keyword or not, with one of its values."""
        return {key: self.choice(values) for key, values in choices.items() if self.chance(0.4)}

    def shape(self, min_rank):
        rank = max(self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5]), min_rank)
        shape = [self.choice([1, 2, 2, 3, 4, 5]) for _ in range(rank)]
        if rank:
            shape[-1] = self.choice([self.randint(1, 70), 8 * self.randint(1, 20)])
            if self.chance(0.04):
                long = self.choice([self.randint(100, 20000), 8 * self.randint(16, 2500)])
                shape = [min(size, 2) for size in shape[:-1]] + [min(shape[-1], 16)]
                place = self.randrange(rank)
                shape[place] = 1
                shape[place] = min(long, 40000 // math.prod(shape))
            if self.chance(0.02):
                shape[self.randrange(rank)] = 0
        return tuple(shape)

    def large_shape(self, min_rank):
        width = self.choice([1, 2, 8, 8]) * self.randint(1, 300)
        outer = [self.randint(1, 3) for _ in range(max(min_rank - 2, self.randint(0, 1)))]
        return (*outer, self.randint(2**16, 90000) // (width * math.prod(outer)) + 1, width)

    def product_sizes(self):
        """The leading dimensions, and three widths. An epilogue needs multiples of 8."""
        # Few and small; some tiles each way; several chunks of the loss.
        tokens, width = self.choices([(20, 96), (300, 400), (10000, 24)], [88, 10, 2])[0]
        tokens = 0 if self.chance(0.02) else self.randint(1, tokens)
        rows = self.choice([(tokens,)] * 6 + [(2, tokens // 2), (tokens // 3, 1, 3), ()])
        step = self.choice([1, 8, 8, 8])
        return rows, *(step * self.randint(1, width // step) for _ in range(3))

    def strides(self, shape):
        rank = len(shape)
        order = self.sample(range(rank), rank) if self.chance(0.2) else None
        gaps = [self.choice([0, 1, 2, 3, 8, 16]) for _ in shape] if self.chance(0.4) else None
        return strides_for(shape, order, gaps, self.choice([2, 3]) if self.chance(0.1) else 1)

    def offset(self):
        return 0 if self.chance(0.5) else self.randint(1, 8)

    def backend(self, device):
        isa = self.choice([name for name in BACKENDS if name != "cuda"])
        return "cuda" if device == "cuda" else isa


def act_options(dice):
    act = dice.choice(table.ACTS)
    return {"act": act} | (dice.some(beta=[0.5, 1.702, 3.0]) if act == "swish" else {})


def gate_options(dice, packed):
    options = act_options(dice) | dice.some(swap=[True], limit=[1.5, 7.0], offset=[1.0, -0.25])
    if "limit" in options:
        options |= dice.some(limit_after=[True])
    return options | (dice.some(interleaved=[True]) if packed else {})


def any_gate(dice):
    form = dice.choice(["packed", "bias", "up", "broadcast"])
    packed = form in ("packed", "bias")
    dim = dice.some(dim=[0, 1, -2]) if packed else {}
    return table.gated("gated_act", form, **gate_options(dice, packed), **dim)


def any_bias(dice):
    return table.biased("bias_act", **act_options(dice), **dice.some(dim=[0, 1, -2]))


def any_norm(dice):
    form = dice.choice(["", "no_weight", "float32_weight", "three", "broadcast"])
    options = dice.some(eps=[1e-5, 0.5], round_before_weight=[True], weight_offset=[1.0, -0.5])
    if form == "no_weight":
        options.pop("weight_offset", None)
    return table.norm(dice.choice(["rms_norm", "add_rms_norm"]), form, **options)


def any_layer_norm(dice):
    name = dice.choice(["layer_norm", "add_layer_norm"])
    given = [
        key for key in ("float32", "weight", "bias", "gate", "scale", "shift") if dice.chance(0.5)
    ]
    kind = dice.choice(["column", "sample", "position", "full", "row"])
    return table.layer_norm(name, "-".join(given), kind, **dice.some(eps=[1e-6, 0.5]))


def any_gated_norm(dice):
    options = dice.some(act=["sigmoid"], gate_first=[True], eps=[0.5], round_before_weight=[True])
    return table.gated_norm(dice.choice(["", "no_weight"]), **options)


def any_rotary(dice):
    name = dice.choice(["rope", "rms_norm_rope"])
    form = "-".join(key for key in ("partial", "float32", "no_weight") if dice.chance(0.3))
    options = dice.some(interleaved=[True])
    if name == "rms_norm_rope":
        options |= dice.some(eps=[0.5], round_before_weight=[True])
        options |= {} if "no_weight" in form else dice.some(weight_offset=[1.0])
    return table.rotary(
        name, form, dice.choice(["column", "sample", "position", "full"]), **options
    )


def loss_options(dice):
    options = dice.some(ignore_index=[-1, 0], label_smoothing=[0.1, 1.0], softcap=[2.0, 30.0])
    return {"reduction": dice.choice(["none", "sum", "mean"])} | options


def any_loss(dice):
    return table.loss(**loss_options(dice))


def any_experts(dice):
    groups = dice.choice([1, 1, 2, 3, 4, 8, 33])
    routing = {"k": dice.randint(1, 12), "groups": groups, "top_groups": dice.randint(1, groups)}
    scale = dice.some(scale=[2.5, -1.0])
    return dice.choice(
        [
            table.multi_add(dice.choice(["", "weights", "float32_weights"]), dice.randint(1, 10)),
            table.normalize_sum(**dice.some(sigmoid=[True], eps=[0.25]), **scale),
            table.router(
                dice.choice(["", "bias"]), **routing, **scale, **dice.some(normalize=[False])
            ),
            table.router(
                "", "softmax_topk", k=routing["k"], **scale, **dice.some(normalize=[False])
            ),
        ]
    )


def any_quantised(dice):
    given = dice.choice([[], [], ["bias"], ["up"], ["int32"], ["int32", "row_scale", "bias"]])
    if "up" in given or dice.chance(0.5):
        options = gate_options(dice, "up" not in given) | {"gated": True}
    else:
        options = act_options(dice) if dice.chance(0.7) else {}
    target = dice.choice(list(oracle.LARGEST))
    if dice.chance(0.5):
        options |= dice.some(group_size=[32, 64, 128], pow2_scale=[True], min_amax=[1e-4, 2.0])
        return table.quantised("act_quant", "-".join(given), out_dtype=target, **options)
    given += [name for name in ("shift", "smooth") if dice.chance(0.4)]
    if dice.chance(0.3):
        target = dice.choice(table.TUNED)
    else:
        given.append("scale")
    if target == torch.int8:
        options |= dice.some(rounding=["away"], qmin=[-128, -8, 0], qmax=[7, 100])
    return table.quantised("scaled_act", "-".join(given), out_dtype=target, **options)


def from_the_table(dice):
    return dice.choice(table.CASES)


MAKERS = [from_the_table] * 5 + [any_gate, any_gate, any_bias, any_norm, any_experts]
MAKERS += [any_quantised, any_quantised, any_layer_norm, any_gated_norm, any_rotary, any_loss]


def product_gate_options(dice, form):
    return gate_options(dice, form == "packed") | dice.some(round_steps=[True])


def any_linear_act(dice, draw):
    rows, hidden, inner, _ = dice.product_sizes()
    return products.linear_act(draw, rows, hidden, inner, dice.chance(0.7), **act_options(dice))


def any_gated_linear(dice, draw):
    rows, inner, outputs, _ = dice.product_sizes()
    form = dice.choice(["packed", "up", "broadcast"])
    options = product_gate_options(dice, form)
    return products.gated_linear(draw, rows, inner, outputs, form, dice.chance(0.5), **options)


def any_gated_mlp(dice, draw):
    form = dice.choice(["packed", "up"])
    return products.gated_mlp(draw, *dice.product_sizes(), form, **product_gate_options(dice, form))


def any_linear_loss(dice, draw):
    rows, hidden, classes, _ = dice.product_sizes()
    options = loss_options(dice)
    product = products.linear_cross_entropy(
        draw, rows, hidden, classes, dice.chance(0.5), **options
    )
    ranks = classes > 0 and dice.chance(0.5)
    return dataclasses.replace(product, name=f"{product.name}_argmax") if ranks else product


def any_gated_experts(dice, draw):
    rows, hidden, inner, _ = dice.product_sizes()
    tokens = math.prod(rows)
    # Above 64 choices it takes another route.
    k = 65 if tokens <= 20 and dice.chance(0.05) else dice.randint(1, 4)
    sizes = tokens, hidden, inner, dice.randint(1, 9), k
    biases = dice.chance(0.4), dice.chance(0.4)
    weights_dtype = dice.choice([draw.dtype, torch.promote_types(draw.dtype, torch.float32)])
    options = product_gate_options(dice, "packed")
    return products.gated_experts(draw, *sizes, biases, weights_dtype, **options)


PRODUCT_MAKERS = [any_gated_mlp] * 3 + [any_linear_act] * 2
PRODUCT_MAKERS += [any_gated_linear, any_linear_loss, any_gated_experts]


def varied(dice, case, x, specials):
    """An input with special values, and perhaps another dtype or a dimension that broadcasts."""
    if not is_float(x):
        return x
    if case.family != "quantised" and dice.chance(0.1):
        x = x.to(dice.choice(table.FLOATS))
    broadcasts = case.family == "arithmetic" or (case.family == "gated" and case.variant == "up")
    if broadcasts and x.ndim and dice.chance(0.3):
        x = x[tuple(slice(1) if dice.chance(0.5) else slice(None) for _ in x.shape)].contiguous()
    # Scales, divisors and the inputs of log and sqrt are drawn positive, and stay so.
    if specials and (specials is NON_FINITE or (x < 0).any()):
        for _ in range(min(x.numel(), dice.randint(0, 6))):
            x.view(-1)[dice.randrange(x.numel())] = dice.choice(specials)
    return x


def placed(dice, x, device):
    """x in a random layout. It is built on the CPU, and reaches the device in one copy."""
    if not isinstance(x, torch.Tensor):
        return x
    view, buffer = guarded(x.shape, dice.strides(x.shape), dice.offset(), x.dtype, "cpu")
    view.copy_(x)
    memory = buffer.to(device, non_blocking=True).view(x.dtype)
    return memory.as_strided(x.shape, view.stride(), view.storage_offset()).detach()


def has_flushed_factor(formula, inputs):
    """Where an infinity meets an activation so small that it may be flushed, which gives NaN."""

    def with_infinity_as(large):
        wide = [
            x.to(torch.promote_types(x.dtype, torch.float32)) if is_float(x) else x for x in inputs
        ]
        finite = [x.nan_to_num(torch.nan, large, -large) if is_float(x) else x for x in wide]
        return formula(*finite).double()

    # A dequantising scale is multiplied by an accumulator before it meets the activation.
    large = 2.0**-20 / FLUSHED_BELOW
    return (with_infinity_as(large) - with_infinity_as(large / 2)).abs() < 1


def may_be_nan(case, inputs, result, expected):
    """Where a flushed factor may give NaN. In `act_quant` that spreads over its group."""
    if case.name != "act_quant":
        return expected.isinf() & has_flushed_factor(case.reference, inputs)

    def before(*inputs):
        wide = [x.double() if is_float(x) else x for x in inputs]
        return oracle.before_quantising(*wide, **case.options)

    flushed = before(*inputs).isinf() & has_flushed_factor(before, inputs)
    groups = oracle.group_maxima(flushed.double(), **case.options).bool()
    return groups if result == 1 else oracle.by_column(groups, flushed.shape[-1], **case.options)


def has_infinite_factor(case, inputs):
    """Where a norm's weight, bias or scale is infinite: it multiplies these out first."""
    first = 1 if case.name == "layer_norm" else 2
    affine = inputs[first : first + 2]
    if case.name == "group_norm":
        affine = [oracle.by_channel(vector, inputs[0]) for vector in affine]
    factors = float_tensors([*affine, inputs[-2]])
    return sum((x.detach().cpu().isinf() for x in factors), torch.tensor(0)).bool()


def check_non_finite(case, inputs, results):
    """NaN and infinities are where the reference has them."""
    for r, expected in enumerate(as_tuple(case.reference(*inputs))):
        found, expected = results[r].detach().cpu().double(), expected.double()
        # A finite value that the reference rounds to infinity may stay finite here, and vice versa.
        near_overflow = (found.abs() > 6e4) & (found.sign() == expected.sign())
        near_overflow &= expected.abs() > 6e4
        differ = (found.isnan() != expected.isnan()) | (found.isinf() != expected.isinf())
        differ |= found.isinf() & (found != expected)
        if case.family in ("gated", "quantised") and differ.any():
            differ &= ~(found.isnan() & may_be_nan(case, inputs, r, expected))
        if case.name.endswith("layer_norm") and differ.any():
            differ &= ~(found.isnan() & expected.isinf() & has_infinite_factor(case, inputs))
        if case.name == "group_norm":
            differ &= ~(found.isnan() & has_infinite_factor(case, inputs))
        assert_none(differ & ~near_overflow, "non-finite values", got=found, reference=expected)


def check_out(dice, case, inputs, results):
    outs = {}
    for name, result in zip(("out", "residual_out"), results, strict=False):
        layout = dice.strides(result.shape), dice.offset()
        outs[name] = guarded(result.shape, *layout, result.dtype, result.device)
    with torch.no_grad():
        written = case.fused(*inputs, **{name: view for name, (view, _) in outs.items()})
    assert_same_bits(as_tuple(written), results, "out")
    for view, buffer in outs.values():
        assert_guards_intact(view, buffer)


def check_backward(dice, case, inputs, results):
    device = results[0].device
    grads = draw_grads([r.detach().cpu() for r in results], dice.getrandbits(31))
    gradients = gradients_of(inputs, results, [placed(dice, grad, device) for grad in grads])
    check_gradients(case, inputs, results, grads, gradients)


def draw_call(dice, device):
    case = dice.choice(MAKERS)(dice)
    if case.has_out_dtype and dice.chance(0.15):
        options = case.options | {"out_dtype": dice.choice(table.TUNED)}
        case = dataclasses.replace(
            case, options=options, oracle_formula=_without_out_dtype(case.oracle_formula)
        )
    dtype = dice.choice(DTYPES)
    shape = (dice.large_shape if dice.chance(LARGE_SHARE[device]) else dice.shape)(case.min_rank)
    inputs = case.make("cpu", dtype, shape, seed=dice.getrandbits(31))
    specials = dice.choice([None, None, FINITE, FINITE, NON_FINITE])
    return case, [varied(dice, case, x, specials) for x in inputs], specials is not NON_FINITE


def _without_out_dtype(oracle_formula):
    return lambda *inputs, out_dtype, **settings: oracle_formula(*inputs, **settings)


def describe(x):
    if not isinstance(x, torch.Tensor):
        return repr(x)
    return f"{table.dtype_name(x.dtype)}{list(x.shape)} strides {x.stride()} +{x.storage_offset()}"


def moved(x, device):
    return x.to(device, non_blocking=True).detach() if torch.is_tensor(x) else x


def op_trial(dice, device):
    """The backend, a case, its inputs, and the function that checks it."""
    case, dense, finite = draw_call(dice, device)
    backend = dice.backend(device)
    inputs = [placed(dice, x, device) for x in dense]
    for x in float_tensors(inputs):
        x.requires_grad_(case.differentiable and finite and dice.chance(0.7))

    def check():
        results = as_tuple(case.fused(*inputs))
        copies = [moved(x, device) for x in dense]
        assert_same_bits(results, as_tuple(case.fused(*copies)), "in another layout, result")
        (check_results if finite else check_non_finite)(case, dense, results)
        if any(result.requires_grad for result in results):
            check_backward(dice, case, inputs, results)
        if case.has_out and dice.chance(0.5):
            check_out(dice, case, inputs, results)

    return backend, case, inputs, check


def product_trial(dice, device):
    draw = table.Draw("cpu", dice.choice(DTYPES + table.HALVES * 2), dice.getrandbits(31))
    product = dice.choice(PRODUCT_MAKERS)(dice, draw)
    # Most random layouts rule an epilogue out.
    scattered, trained = dice.choice([0, 0, 0.3, 1]), dice.choice([0, 0.6, 1, 1])

    def place(x):
        return placed(dice, x, device) if dice.chance(scattered) else moved(x, device)

    inputs = [place(x) for x in product.inputs]
    wants = [x.requires_grad_(dice.chance(trained)).requires_grad for x in float_tensors(inputs)]
    in_cublas = device == "cuda" and draw.dtype in table.HALVES and not any(wants)
    in_cublas &= product.name == "linear_act" and product.op.options["act"] == "gelu_tanh"

    def check():
        grad, expected = products.expectations(product, draw, CUBLAS_GELU_ERROR * in_cublas)
        grad = place(grad)
        for in_epilogue in (False, True) if device == "cuda" else (False,):
            with forced(in_epilogue):
                route = "with the epilogue" if in_epilogue else "without the epilogue"
                products.check_product(product, inputs, grad, expected, route)

    return dice.backend(device), product, inputs, check


def is_product(number):
    return number % CASES_A_PRODUCT == 0


def draw_trial(number, device):
    return (product_trial if is_product(number) else op_trial)(Dice(number), device)


def run_case(number, device):
    """None, or a report of the failure."""
    backend, case, inputs, check = draw_trial(number, device)
    try:
        with using(backend):
            check()
    except Exception:
        lines = [f"case {number} on {backend}: {case.id}", *map(describe, inputs)]
        return "\n  ".join(lines) + "\n" + traceback.format_exc(limit=-1)
    return None


def run_batch(numbers, device):
    return [report for number in numbers if (report := run_case(number, device))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=10000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    args = parser.parse_args()

    numbers = range(args.first, args.first + args.cases)
    batches = [numbers[i : i + CASES_A_BATCH] for i in range(0, args.cases, CASES_A_BATCH)]
    start, done, failures = time.monotonic(), 0, 0
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, context, torch.set_num_threads, (1,)) as pool:
        found = pool.map(run_batch, batches, [args.device] * len(batches))
        for batch, reports in zip(batches, found, strict=True):
            for report in reports[: max(20 - failures, 0)]:
                print(report)
            done, failures = done + len(batch), failures + len(reports)
            if done % 10000 == 0 or done == args.cases:
                seconds = time.monotonic() - start
                print(f"{done} cases, {failures} failures, {seconds:.0f} s", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

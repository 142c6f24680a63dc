"""A seeded differential fuzzer of the rewriter: a random `forward`, patched and not.

    PYTHONPATH=tests python tests/patch/fuzz_rewrites.py --cases 10000
    PYTHONPATH=tests python tests/patch/fuzz_rewrites.py --first 4711 --cases 1     # One case again.

A case's number decides all about it. Both modules must give the same results, gradients, changes to
their inputs, calls of hooks and exceptions. Values are compared in float64; the other precisions
are there for the dtypes.
"""

import argparse
import copy
import difflib
import re
import sys
import textwrap
import traceback
from collections import Counter

import torch
from random_forwards import HELPERS, LOSS, PARAMETERS, PATTERNS, random_body
from torch import Tensor, nn
from written import SHAPE, WIDTH, data, row, written

import fusewise
from support.dice import Dice
from support.model_checks import FusedCalls, assert_close, randn

try:
    from transformers.loss.loss_utils import ForCausalLMLoss
except ImportError:
    ForCausalLMLoss = None

HAS_LOSS = ForCausalLMLoss is not None
F64, F32, BF16, F16 = torch.float64, torch.float32, torch.bfloat16, torch.float16
# The dtypes of the weights, of x and y, and of autocast.
PRECISIONS = [(F64, F64, F64, None)] * 10 + [
    *((dtype, dtype, dtype, None) for dtype in (F32, BF16, BF16, F16)),
    *((F32, F32, F32, BF16), (F32, BF16, F32, BF16), (BF16, BF16, F32, None)),
]
MODES = [torch.enable_grad] * 3 + [torch.no_grad, torch.inference_mode]
Y = ["y"] * 6 + ["x", "x[:]", "y.detach()", "y.mT.contiguous().mT"]
Z = ["0.5", "3", "True", "None", "y[0, 0]", "y.sum()", "labels[..., None]", "y[..., :3]", "x"]
# A fused op may run what these stop: mixed dtypes, and a change in place of one part of a chunk.
LIMITS_OF_PYTORCH = "same dtype|mixed dtype|expected scalar type|returns multiple views"
LABELS = torch.arange(12).view(SHAPE[:2]) % 3


class LayerScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = row()

    def forward(self, x):
        return x * self.weight


def parts(dice):
    def linear(outputs=WIDTH, bias=False):
        return nn.Linear(WIDTH, outputs, bias)

    return {
        **{name: linear(bias=True) for name in ("a", "b", "c")},
        **{name: linear() for name in ("gate", "up", "down")},
        "packed": linear(2 * WIDTH, bias=True),
        "gate_up": linear(2 * WIDTH),
        "lm_head": linear(23),
        "loss_function": ForCausalLMLoss,
        "act": dice.choice([nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.ReLU()]),
        "other_act": nn.GELU(),
        "in_place": nn.SiLU(inplace=True),
        "norm": nn.RMSNorm(WIDTH, 1e-2),
        "layer_norm": nn.LayerNorm(WIDTH, 1e-2),
        "bare_norm": nn.LayerNorm(WIDTH, 1e-2, elementwise_affine=False),
        "drop": nn.Dropout(dice.choice([0.0, 0.0, 0.25])),
        "same": nn.Identity(),
        "scale": LayerScale(),
        "row": row(),
        "number": 1.5,
    }


class Case:
    def __init__(self, number):
        dice = Dice(number)
        self.body = random_body(dice, PATTERNS + [LOSS] * HAS_LOSS)
        self.parts = parts(dice)
        modules = [name for name, part in self.parts.items() if isinstance(part, nn.Module)]
        called = [name for name in modules if f"self.{name}(" in self.body]
        self.hooked = [name for name in called if dice.chance(0.5)] if dice.chance(0.3) else []
        self.hooks_edit = dice.chance(0.3)
        self.frozen = [name for name in called if dice.chance(0.1)]
        self.dtype, *self.input_dtypes, self.autocast = dice.choice(PRECISIONS)
        self.arguments = f"x, {dice.choice(Y)}, {dice.choice(Z)}, labels"
        self.mode, self.training = dice.choice(MODES), dice.chance(0.8)
        self.delegates, self.keep_logits = dice.chance(0.1), dice.chance(0.3)

    def __str__(self):
        settings = (f"{k}={v}" for k, v in vars(self).items() if k not in ("body", "parts"))
        parts = f"act={self.parts['act']}, drop={self.parts['drop']}"
        return f"{', '.join(settings)}, {parts}\n{self.function('forward')}"

    def function(self, name):
        return f"def {name}(self, {PARAMETERS}):\n{textwrap.indent(self.body, '    ')}"

    def module(self):
        body, before = self.body, HELPERS
        if self.delegates:
            body, before = f"return inner(self, {PARAMETERS})", HELPERS + self.function("inner")
        module = written(body, PARAMETERS, before, **copy.deepcopy(self.parts))
        for name in self.frozen:
            getattr(module, name).requires_grad_(False)
        return module.to(self.dtype).train(self.training)


class Call:
    """All that a user can see of one call."""

    def __init__(self, module, case):
        self.module, self.case = module, case
        self.events, self.tensors = [], []
        self.ends, self.error = [], None
        module.log, module.watch = self.log, self.watch
        for name in case.hooked:
            self.watch(getattr(module, name), name)
        x, y = (t.to(d).requires_grad_() for t, d in zip(data(), case.input_dtypes, strict=True))
        self.leaves = [x, y, *(p for p in module.parameters() if p.requires_grad)]
        torch.manual_seed(0)
        with case.mode(), torch.autocast("cpu", case.autocast, enabled=bool(case.autocast)):
            # Autograd lets no one change a leaf in place.
            inputs = {"x": x.clone(), "y": y.clone(), "labels": LABELS.clone()}
            module.kept = inputs["x"]
            arguments = eval(case.arguments, {}, inputs)
            try:
                results = self.log(module(*arguments), "result")
                self.ends = [y for y in results if isinstance(y, Tensor) and y.grad_fn]
            except Exception as error:
                self.error = error
                self.log(type(error).__name__, "raised")
        self.log([*inputs.values(), module.kept, module.number, torch.rand(1)], "afterwards")

    def log(self, value, label="log"):
        if type(value) in (list, tuple):
            for part in value:
                self.log(part, label)
        elif isinstance(value, Tensor):
            self.events.append(f"{label}: {value.dtype} {value.shape} {value.requires_grad=}")
            self.tensors.append(value.detach().clone())
        else:
            self.events.append(f"{label}: {value}")
        return value

    def watch(self, submodule, name="watched"):
        def hook(_, inputs, output):
            self.log([inputs, output], name)
            if self.case.hooks_edit:
                self.module.kept.mul_(0.5)

        submodule.register_forward_hook(hook)

    def gradients(self):
        """Of the results and the leaves. None if a saved tensor has been changed in place."""
        grads = [randn(*y.shape, 1, seed=7 + i).to(y)[..., 0] for i, y in enumerate(self.ends)]
        try:
            return [*grads, *torch.autograd.grad(self.ends, self.leaves, grads, allow_unused=True)]
        except RuntimeError as error:
            if re.search("modified (by an )?inplace", str(error)):
                return None
            raise

    def log_gradients(self, grads):
        self.events += [f"gradient {i}: {getattr(g, 'dtype', None)}" for i, g in enumerate(grads)]
        # As one tensor, since a gradient that cancels to zero has no scale of its own.
        self.tensors.append(torch.cat([g.flatten() for g in grads if g is not None]))

    def nodes(self):
        """The names in autograd's graph."""
        nodes, pending = set(), [y.grad_fn for y in self.ends]
        while pending:
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return {re.findall(r"\w+", node.name())[-1] for node in nodes}


def check(case):
    """Gives what the case has reached: fusions in the report, ops, nodes and outcomes."""
    original = case.module()
    twin = copy.deepcopy(original)
    replaced = fusewise.patch(twin, keep_logits=case.keep_logits).replaced
    expected = Call(original, case)
    with FusedCalls() as ops:
        found = Call(twin, case)
    if re.search(LIMITS_OF_PYTORCH, str(expected.error)):
        return set()
    fusions = re.split(r"(?:\(\w+\))?(?:[,;] |$)", replaced[""].detail) if "" in replaced else []
    reached = {*(f"report: {name}" for name in fusions), *ops, *found.nodes()}
    reached.add("raised" if expected.error else "returned")

    # A change through `.data` spoils what autograd has saved, and it does not notice.
    if expected.ends and found.events == expected.events and ".data" not in case.body:
        # Either may find a saved tensor changed: a fused op saves its inputs.
        gradients = found.gradients(), expected.gradients()
        if all(gradients):
            found.log_gradients(gradients[0])
            expected.log_gradients(gradients[1])
            reached.add("gradients")
    errors = f"original, error: {expected.error!r}", f"patched, error: {found.error!r}"
    assert found.events == expected.events, "\n".join(
        difflib.unified_diff(expected.events, found.events, *errors, lineterm="")
    )
    if case.dtype is F64:
        narrows = re.search(r"float\(|loss_function", case.body)
        assert_close(found.tensors, expected.tensors, F32 if narrows else F64)
    return reached


def run_cases(numbers):
    """A report for each failure, and how many cases reached what."""
    reports, reached = [], Counter()
    for number in numbers:
        case = Case(number)
        try:
            reached.update(check(case))
        except Exception:
            reports.append(f"Case {number}: {case}\n{traceback.format_exc(limit=-1)}")
    return reports, reached


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=10000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    args = parser.parse_args()
    reports, _ = run_cases(range(args.first, args.first + args.cases))
    print(*reports[:20], f"{args.cases} cases, {len(reports)} failures", sep="\n")
    return int(bool(reports))


if __name__ == "__main__":
    sys.exit(main())

"""A seeded differential fuzzer of `patch`: a random module, patched and not.

    PYTHONPATH=tests python tests/patch/fuzz_patch.py --cases 10000
    PYTHONPATH=tests python tests/patch/fuzz_patch.py --first 4711 --cases 1

A case's number decides all about it, so the second command repeats one. Both modules must give the
same results, strides, gradients, changes to their inputs, calls of hooks and exceptions. Values are
compared in float64; the other precisions are there for the dtypes.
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
from random_modules import (
    CHANGES_OF_THE_MODULE,
    HARMLESS_HELPERS,
    HELPERS,
    LAYERS,
    LOSS,
    NEAR_MISSES,
    NESTED,
    NEW_HOOKS,
    PARAMETERS,
    PATTERNS,
    random_body,
)
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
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
LAYOUTS = [
    *("{0}.mT.contiguous().mT", "{0}.transpose(0, 1).contiguous().transpose(0, 1)"),
    *("{0}[:1].expand_as({0})", "{0}[..., :1].expand_as({0})"),
]
X = ["x"] * 8 + [layout.format("x") for layout in LAYOUTS]
Y = ["y"] * 8 + ["x", "x[:]", "y.detach()", *(layout.format("y") for layout in LAYOUTS)]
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

    def sequence():
        middle = dice.choice([[nn.GELU()], [nn.SiLU(), nn.Dropout(0.0)], [nn.ReLU(inplace=True)]])
        first = dice.choice([[], [], [nn.LayerNorm(WIDTH, 1e-2)]])
        return nn.Sequential(*first, linear(bias=dice.chance(0.8)), *middle, linear(bias=True))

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
        "wide_norm": nn.LayerNorm(SHAPE[1:], 1e-2),
        "sequence": sequence(),
        "drop": nn.Dropout(dice.choice([0.0, 0.0, 0.25])),
        "same": nn.Identity(),
        "scale": LayerScale(),
        "row": row(),
        "number": 1.5,
    }


class Design:
    """A random forward, and the parts that it names."""

    def __init__(self, dice, body, changes=()):
        self.body, self.delegates = body, dice.chance(0.1)
        self.parts = {k: v for k, v in parts(dice).items() if re.search(rf"self\.{k}\b", body)}
        self.child, self.layers = None, []
        if "self.child" in body:
            self.child = Design(dice, random_body(dice, [PATTERNS] * 3 + [NEAR_MISSES], changes))
        if "self.layers" in body:
            self.layers = [Design(dice, dice.choice(LAYERS)) for _ in range(2)]
            self.layers += self.layers[-1:] * dice.chance(0.3)

    def __str__(self):
        chosen = [f"{k}={self.parts[k]}" for k in ("act", "drop", "sequence") if k in self.parts]
        lines = [", ".join([f"delegates={self.delegates}", *chosen]), self.body]
        for name, design in [("child", self.child), *(("layer", each) for each in self.layers)]:
            lines += [f"{name}:\n{textwrap.indent(str(design), '    ')}"] if design else []
        return "\n".join(lines)

    def module(self, helpers, parameters=PARAMETERS):
        body, before, attributes = self.body, helpers, copy.deepcopy(self.parts)
        if self.delegates:
            before += f"def inner(self, {parameters}):\n{textwrap.indent(body, '    ')}"
            body = f"return inner(self, {parameters})"
        if self.child:
            attributes["child"] = self.child.module(helpers)
        if self.layers:
            attributes["layers"] = nn.ModuleList(each.module(helpers, "x") for each in self.layers)
        return written(body, parameters, before, **attributes)


class Case:
    def __init__(self, number):
        dice = Dice(number)
        # A checkpoint runs the forward again, which must then compute the same.
        self.checkpointed = dice.chance(0.3)
        changes = NEW_HOOKS if self.checkpointed else CHANGES_OF_THE_MODULE
        kinds = [PATTERNS + [LOSS] * 2 * HAS_LOSS] * 4 + [NEAR_MISSES, NESTED]
        self.design = Design(dice, random_body(dice, kinds, changes), changes)
        modules = list(self.design.module(HELPERS).named_modules())[1:]
        names = [name for name, part in modules if not isinstance(part, nn.ModuleList)]
        share = dice.choice([0.15, 0.5]) if dice.chance(0.3) else 0
        self.hooked = [name for name in names if dice.chance(share)]
        self.hooks_edit = dice.chance(0.3) and not self.checkpointed
        self.frozen = [name for name in names if dice.chance(0.1)]
        self.dtype, *self.input_dtypes, self.autocast = dice.choice(PRECISIONS)
        self.arguments = f"{dice.choice(X)}, {dice.choice(Y)}, {dice.choice(Z)}, labels"
        self.mode = torch.enable_grad if self.checkpointed else dice.choice(MODES)
        self.training, self.keep_logits = dice.chance(0.8), dice.chance(0.3)
        self.helpers_edit = True
        # A plan remembers what it chose for earlier calls, of any module of the class.
        others = [
            {},
            {},
            {"mode": dice.choice(MODES)},
            {"autocast": None if self.autocast else BF16},
        ]
        others += [{"arguments": f"{dice.choice(X)}, {dice.choice(Y)}, {dice.choice(Z)}, labels"}]
        others += [{"input_dtypes": dice.choice(PRECISIONS)[1:3]}]
        self.earlier = [dice.choice(others) for _ in range(dice.choice([0, 1, 2]))]

    def __str__(self):
        settings = (f"{k}={v}" for k, v in vars(self).items() if k != "design")
        return f"{', '.join(settings)}\n{self.design}"

    def but(self, **changes):
        case = copy.copy(self)
        vars(case).update(changes)
        return case

    def module(self):
        module = self.design.module(HELPERS if self.helpers_edit else HARMLESS_HELPERS)
        for name in self.frozen:
            module.get_submodule(name).requires_grad_(False)
        return module.to(self.dtype).train(self.training)


class Call:
    """All that a user can see of one call."""

    def __init__(self, module, case, checkpointed):
        self.module, self.case = module, case
        self.events, self.tensors = [], []
        self.ends, self.error, self.is_over = [], None, False
        self.written = [part for part in module.modules() if type(part).__name__ == "Written"]
        for part in self.written:
            part.log, part.watch = self.log, self.watch
        for name in case.hooked:
            self.watch(module.get_submodule(name), name)
        x, y = (t.to(d).requires_grad_() for t, d in zip(data(), case.input_dtypes, strict=True))
        self.leaves = [x, y, *(p for p in module.parameters() if p.requires_grad)]
        torch.manual_seed(0)
        with case.mode(), torch.autocast("cpu", case.autocast, enabled=bool(case.autocast)):
            try:
                if checkpointed:
                    results = checkpoint(self.forward, x, y, use_reentrant=False)
                else:
                    results = self.forward(x, y)
                self.log(results, "result")
                self.ends = [y for y in results if isinstance(y, Tensor) and y.grad_fn]
            except Exception as error:
                self.error = error
                self.log(type(error).__name__, "raised")
        state = [(part.kept, getattr(part, "number", None)) for part in self.written]
        self.log([*self.inputs.values(), state, torch.rand(1)], "afterwards")
        # How far a checkpoint recomputes depends on what was saved.
        self.is_over = True

    def forward(self, x, y):
        # Autograd lets no one change a leaf in place.
        self.inputs = {"x": x.clone(), "y": y.clone(), "labels": LABELS.clone()}
        for part in self.written:
            part.kept = self.inputs["x"]
        return self.module(*eval(self.case.arguments, {}, self.inputs))

    def log(self, value, label="log"):
        if self.is_over:
            return value
        if type(value) in (list, tuple):
            for part in value:
                self.log(part, label)
        elif isinstance(value, Tensor):
            strides = [s for s, n in zip(value.stride(), value.shape, strict=True) if n > 1]
            form = f"{value.dtype} {value.shape} {strides=} {value.requires_grad=}"
            self.events.append(f"{label}: {form}")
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
        """Of the results and the leaves. None if a write in place has made them impossible."""
        grads = [randn(*y.shape, 1, seed=7 + i).to(y)[..., 0] for i, y in enumerate(self.ends)]
        try:
            return [*grads, *torch.autograd.grad(self.ends, self.leaves, grads, allow_unused=True)]
        except RuntimeError as error:
            # The second is about a write to an expanded tensor.
            if re.search("modified (by an )?inplace|more than one element", str(error)):
                return None
            raise

    def log_gradients(self, grads):
        self.events += [f"gradient {i}: {getattr(g, 'dtype', None)}" for i, g in enumerate(grads)]
        # As one tensor, since a gradient that cancels to zero has no scale of its own.
        self.tensors.append(torch.cat([g.flatten() for g in grads if g is not None]))


def check(case, checkpointed=False):
    """Gives what the case has reached: ops and outcomes."""
    original = case.module()
    twin = copy.deepcopy(original)
    fusewise.patch(twin, keep_logits=case.keep_logits)
    for changes in case.earlier:
        with FusedCalls():
            Call(copy.deepcopy(twin), case.but(**changes), checkpointed=False)
    expected = Call(original, case, checkpointed)
    with FusedCalls() as ops:
        found = Call(twin, case, checkpointed)
    if re.search(LIMITS_OF_PYTORCH, str(expected.error)):
        return set()
    reached = {*ops, "raised" if expected.error else "returned"}

    # A change through `.data` spoils what autograd has saved, and it does not notice.
    is_sound = expected.ends and found.events == expected.events and ".data" not in str(case.design)
    if is_sound and (wanted := expected.gradients()):
        if gradients := found.gradients():
            found.log_gradients(gradients)
            expected.log_gradients(wanted)
            reached.add("checkpointed gradients" if checkpointed else "gradients")
        else:
            # A fused op saves its inputs, and `patch` cannot see what a hook or a helper writes.
            # Nor does a hooked submodule's own plan know of writes outside its parent's forward.
            is_unseen = case.design.delegates and "self.watch" in case.design.body
            assert case.helpers_edit or is_unseen, "Only the patched module finds a tensor changed"
            if case.helpers_edit:
                check(case.but(hooks_edit=False, helpers_edit=False))
    errors = f"original, error: {expected.error!r}", f"patched, error: {found.error!r}"
    assert found.events == expected.events, "\n".join(
        difflib.unified_diff(expected.events, found.events, *errors, lineterm="")
    )
    if case.dtype is F64:
        narrows = re.search(r"float\(|loss_function", str(case.design))
        assert_close(found.tensors, expected.tensors, F32 if narrows else F64)
    # A checkpoint does not notice that a saved tensor has changed, so it comes second.
    if case.checkpointed and "gradients" in reached:
        reached |= check(case, checkpointed=True)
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

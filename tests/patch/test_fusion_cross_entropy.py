"""torch's own cross-entropy in a forward, with the logits kept and without."""

import copy

import pytest
import torch
import torch.nn.functional as F
from patched_runs import assert_same_gradients, loss_op, patched, step
from torch import nn
from written import WIDTH, Ops, ours, written

import fusewise
from fusewise._patching.libraries import torch_loss
from support.model_checks import assert_close, randn
from support.op_table import class_weights
from support.tiny_models import VOCABULARY, randomize, token_ids

V = torch_loss.MANY_CLASSES
FLAT = "logits.view(-1, self.classes), y.view(-1)"
PLAIN = f"loss = F.cross_entropy({FLAT})"
both_ways = pytest.mark.parametrize("keep_logits", [True, False])


def model(body, classes=V, returns="loss, logits", **parts):
    parts = {"head": nn.Linear(WIDTH, classes), "criterion": nn.CrossEntropyLoss()} | parts
    module = written(f"logits = self.head(x)\n{body}\nreturn {returns}", "x, y", **parts)
    module.classes = classes
    module.register_buffer("weights", class_weights(classes))
    module.register_buffer("offset", randn(1, classes))
    return module


def inputs_for(module, rows=(2, 6)):
    weight = module.head.weight
    y = torch.arange(torch.Size(rows).numel(), device=weight.device).view(rows) * 97 % len(weight)
    y[0, 1] = -100
    return randn(*rows, WIDTH, device=weight.device, dtype=weight.dtype), y


def outcome(module, x, y):
    x = x.detach().requires_grad_()
    with Ops() as ops:
        loss, logits = module(x, y)
    grad = randn(*loss.shape, 1, device=x.device, dtype=loss.dtype).squeeze(-1)
    return [loss, *torch.autograd.grad(loss, [x, *module.parameters()], grad)], logits, ops


def compare(module, keep_logits=True, inputs=None, precision=None):
    """The patched module's logits and ops. The second call takes the route of the first."""
    inputs, twin = inputs or inputs_for(module), patched(module, keep_logits=keep_logits)
    expected, expected_logits, _ = outcome(module, *inputs)
    for _ in range(2):
        found, logits, ops = outcome(twin, *inputs)
        assert_close(found, expected, precision)
    if logits is not None:
        assert_close(logits, expected_logits, precision)
    return logits, ops


def assert_fused(module, keep_logits, **options):
    logits, ops = compare(module, keep_logits, **options)
    assert (logits is not None) == keep_logits
    assert ops[loss_op(keep_logits)] == 1 and not ops["aten._log_softmax"]


@both_ways
@pytest.mark.parametrize(
    "body",
    [
        PLAIN,
        f"loss = self.criterion({FLAT})",
        f"loss = nn.CrossEntropyLoss(self.weights, label_smoothing=0.1)({FLAT})",
        f"loss_fct = nn.CrossEntropyLoss(reduction='sum')\nloss = loss_fct({FLAT})",
        f"loss = F.cross_entropy({FLAT}, self.weights, reduction='none')",
        "y = y.flatten().clamp(min=0)\n"
        "loss = F.cross_entropy(target=y, input=logits.flatten(0, 1), ignore_index=0)",
        "loss = F.cross_entropy(logits.float().view(-1, logits.size(-1)), y.view(-1))",
        "b, t, c = logits.shape\nloss = F.cross_entropy(logits.view(b * t, c).float(), y.view(-1))",
        "z = logits[..., :-1, :].contiguous()\ny = y[:, 1:].to(z.device)\n"
        "loss = self.criterion(z.view(-1, z.size(-1)), y.reshape(-1))",
        "z = logits.float()[:, :-1].transpose(1, 2)\n"
        "loss = F.cross_entropy(z, y[:, 1:], reduction='none')",
        "loss = F.cross_entropy(logits.permute(0, 2, 1).contiguous(), y)",
        f"logits = logits + self.offset.to(logits.device)\ny = y.to(logits.device)\n{PLAIN}",
        f"logits = (logits / 3).tanh() * 3\n{PLAIN}",
    ],
)
def test_the_loss_is_one_op(body, keep_logits, device):
    assert_fused(model(body).to(device), keep_logits)


@both_ways
def test_the_options_of_a_module_may_change(keep_logits):
    module = model(f"loss = self.criterion({FLAT})")
    twin, inputs = patched(module, keep_logits=keep_logits), inputs_for(module)
    for name, value in {
        "weight": module.weights,
        "label_smoothing": 0.2,
        "reduction": "sum",
    }.items():
        setattr(module.criterion, name, value), setattr(twin.criterion, name, value)
        found, _, ops = outcome(twin, *inputs)
        assert_close(found, outcome(module, *inputs)[0])
        assert ops[loss_op(keep_logits)] == 1


@pytest.mark.parametrize(
    ("between", "fused"),
    [
        ("loss_fct.label_smoothing = 0.3", 1),
        ("loss_fct.register_forward_hook(lambda *args: 2 * args[2])", 0),
        ("loss_fct = sorted([nn.NLLLoss()])[0]", 0),
    ],
)
def test_unknown_code_after_the_module_is_built(between, fused):
    body = f"loss_fct = nn.CrossEntropyLoss()\n{between}\nloss = loss_fct({FLAT})"
    assert compare(model(body))[1]["cross_entropy"] == fused


def test_a_module_that_was_built_before_unknown_code_compiles_whole():
    body = "loss_fct = nn.CrossEntropyLoss()\ny = torch.where(y == 0, -100, y)\n"
    module = model(f"{body}loss = loss_fct({FLAT})")
    torch.compiler.reset()
    compiled = torch.compile(patched(module), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs_for(module)), module(*inputs_for(module)))


@both_ways
@pytest.mark.parametrize("cast", ["", ".float()"])
@pytest.mark.parametrize("way", ["bfloat16", "float64", "autocast"])
def test_the_result_has_torchs_dtype(way, cast, keep_logits, device):
    weights = f"self.weights{cast}"
    body = f"loss = F.cross_entropy(logits{cast}.view(-1, {V}), y.view(-1), {weights})"
    module = model(body).to(device, torch.float32 if way == "autocast" else getattr(torch, way))
    precision = torch.float32 if way == "float64" else torch.bfloat16
    with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
        assert_fused(module, keep_logits, precision=precision)


@pytest.mark.parametrize(
    "body",
    [
        "loss = F.cross_entropy(logits.transpose(1, 2).unflatten(2, (2, 3)), y.view(2, 2, 3))",
        f"loss = F.cross_entropy(logits.view(-1, {2 * V}), y.view(-1)[:6])",
        f"loss = F.cross_entropy(logits[..., :{V}].flatten(0, 1), y.view(-1))",
        f"{PLAIN}\nloss = loss + logits.square().mean()",
        f"logits = logits + x[..., :1]\n{PLAIN}",
        f"{PLAIN}.to(logits.dtype) * len(str(logits.dtype))",
    ],
)
def test_logits_that_must_be_made(body):
    logits, ops = compare(model(body), keep_logits=False)
    assert logits is not None and ours(ops) == {"cross_entropy": 1}


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (lambda: model(PLAIN, returns="loss, logits.argmax(-1)"), "its code needs the logits"),
        (lambda: model(f"logits = logits.relu()\n{PLAIN}"), "no effect on this head"),
        (lambda: model(PLAIN, classes=WIDTH), "no larger than their input"),
        (
            lambda: model("loss = F.mse_loss(logits, logits * 2)", criterion=None),
            "it has no cross-entropy",
        ),
    ],
)
def test_the_report_says_why_logits_are_kept(module, reason):
    assert reason in repr(fusewise.patch(module(), keep_logits=False))


@pytest.mark.parametrize(
    "returns", ["{'loss': loss, 'logits': logits}", "dict(loss=loss, logits=logits)"]
)
def test_logits_that_are_returned_by_name(returns):
    module = model(PLAIN, returns=returns)
    inputs = inputs_for(module)
    assert_close(patched(module, keep_logits=False)(*inputs), module(*inputs) | {"logits": None})


@both_ways
@pytest.mark.parametrize(
    "body",
    [
        "loss = F.cross_entropy(logits.flatten(0, 1), self.offset.softmax(-1).expand(12, -1))",
        f"loss = F.cross_entropy({FLAT}, label_smoothing=-0.5)",
        f"loss = F.cross_entropy({FLAT}, size_average=False)",
        "loss = F.cross_entropy(logits[0, 0], y[0, 0])",
    ],
)
@pytest.mark.filterwarnings("ignore:size_average")
def test_what_the_op_cannot_do_is_left(body, keep_logits):
    logits, ops = compare(model(body), keep_logits)
    assert logits is not None and not ours(ops)


@both_ways
@pytest.mark.parametrize(
    "arguments",
    [
        "logits.flatten(0, 1), y",
        "logits.flatten(0, 1), y.view(-1).to(torch.int32)",
        f"{FLAT}, self.weights.double()",
        f"{FLAT}, reduction='avg'",
    ],
)
def test_torchs_errors_stay(arguments, keep_logits):
    module = model(f"loss = F.cross_entropy({arguments})")
    with pytest.raises((RuntimeError, ValueError)) as expected:
        module(*inputs_for(module))
    with pytest.raises(expected.type) as found:
        patched(module, keep_logits=keep_logits)(*inputs_for(module))
    assert str(found.value) == str(expected.value)


def test_few_classes_are_fused_only_in_a_large_batch(device):
    module = model(PLAIN, classes=8).to(device)
    assert not ours(compare(module)[1])
    assert_fused(module, True, inputs=inputs_for(module, (2, torch_loss.MANY_LOGITS[device] // 16)))


def test_a_replaced_function_or_a_global_hook_is_followed(monkeypatch):
    module = model(f"loss = nn.CrossEntropyLoss()({FLAT})")
    twin, inputs = patched(module), inputs_for(module)
    usual = module(*inputs)[0]

    def double(called, _, result):
        return 2 * result if isinstance(called, nn.CrossEntropyLoss) else None

    with nn.modules.module.register_module_forward_hook(double):
        assert_close(twin(*inputs)[0], 2 * usual)
    monkeypatch.setattr(F, "cross_entropy", lambda logits, *_, **__: logits.sum())
    assert_close(twin(*inputs), module(*inputs))


def test_logits_may_change_in_place_after_the_loss():
    assert_fused(model(f"{PLAIN}\nlogits.mul_(2)"), True)


@both_ways
def test_compiled_and_exported(keep_logits, device):
    body = "z = logits[:, :-1].contiguous()\nloss_fct = nn.CrossEntropyLoss(self.weights)\n"
    module = model(body + "loss = loss_fct(z.view(-1, z.size(-1)), y[:, 1:].flatten())").to(device)
    twin = patched(module, keep_logits=keep_logits)
    torch.compiler.reset()
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend="aot_eager")
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(twin, inputs_for(module), dynamic_shapes=(batch, batch))
    assert "fusewise.cross_entropy" in str(program.graph)
    for rows in ((2, 6), (5, 6)):
        inputs = inputs_for(module, rows)
        loss, logits = module(*inputs)
        for run in (compiled, program.module()):
            assert_close(run(*inputs), (loss, logits if keep_logits else None))


@pytest.mark.compiles
def test_inductor_with_loss_only(device):
    body = f"""loss_fct = nn.CrossEntropyLoss(self.weights, label_smoothing=0.1)
logits = self.head(x) + self.offset
loss = loss_fct({FLAT})"""
    module = model(body).to(device).eval()
    inputs = inputs_for(module)
    expected, expected_logits, _ = outcome(module, *inputs)
    torch.compiler.reset()
    compiled = torch.compile(patched(module, keep_logits=False), fullgraph=True)
    assert_close(compiled(*inputs), (expected[0], expected_logits))
    with fusewise.loss_only():
        loss, logits = compiled(*inputs)
    assert logits is None
    assert_close(
        [loss, *torch.autograd.grad(loss, [*compiled.parameters()], randn(1, device=device)[0])],
        [expected[0], *expected[2:]],
    )


_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 48, "pad_token_id": 0}
_SEQ2SEQ = {"d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1}
_SEQ2SEQ |= {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}
MODELS = {
    "BertForMaskedLM": _SIZES,
    "RobertaForMaskedLM": _SIZES,
    "ModernBertForMaskedLM": _SIZES,
    "T5ForConditionalGeneration": _SEQ2SEQ | {"num_layers": 1, "num_heads": 2, "d_ff": 48},
    "BartForConditionalGeneration": _SEQ2SEQ,
    "WhisperForConditionalGeneration": _SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 5},
}


def assert_same_step(module, inputs, keep_logits):
    twin = patched(module, keep_logits=keep_logits)
    expected, expected_gradients = step(module, inputs)
    step(twin, inputs)  # A classifier learns its kind of problem in its first call.
    with Ops() as ops:
        found, gradients = step(twin, inputs)
    assert ops[loss_op(keep_logits)] == 1 and not ops["aten._log_softmax"]
    assert_close(found.loss, expected.loss)
    assert_close(found.logits, expected.logits if keep_logits else None)
    assert_same_gradients(gradients, expected_gradients)


@both_ways
@pytest.mark.parametrize("name", MODELS)
def test_language_models_of_transformers(name, keep_logits, device):
    cls = getattr(pytest.importorskip("transformers"), name)
    module = randomize(cls(cls.config_class(vocab_size=V, **MODELS[name]))).to(device)
    ids = token_ids(device)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids % 3 == 0, -100)}
    if "Whisper" in name:
        inputs["input_features"] = randn(len(inputs.pop("input_ids")), 8, 10, device=device)
    assert_same_step(module, inputs, keep_logits)


@pytest.mark.parametrize(
    "name",
    ["BertForSequenceClassification", "BertForTokenClassification", "LlamaForTokenClassification"],
)
def test_classifiers_of_transformers(name):
    cls = getattr(pytest.importorskip("transformers"), name)
    module = randomize(cls(cls.config_class(vocab_size=VOCABULARY, num_labels=V, **_SIZES)))
    ids = token_ids()
    inputs = {"input_ids": ids, "labels": ids if "Token" in name else ids[:, 0]}
    assert_same_step(copy.deepcopy(module), inputs, keep_logits=True)

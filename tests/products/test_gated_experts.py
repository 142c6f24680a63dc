"""gated_experts, against a loop over tokens in float64."""

import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusewise
from fusewise._products import experts as _experts
from support import oracle
from support.bounds import assert_same_bits
from support.op_table import FLOATS, Draw, each_dtype, float_tensors

OAI = {"act": "swish", "beta": 1.702, "limit": 7.0, "offset": 1.0, "interleaved": True}
F64 = torch.float64


def make(device="cpu", dtype=F64, tokens=37, experts=6, k=3, hidden=32, width=16, biases=False):
    draw = Draw(device, dtype)
    indices = Draw()((tokens, experts)).topk(k).indices.to(device)
    shapes = [(experts, 2 * width, hidden), (experts, hidden, width)]
    shapes += [(experts, 2 * width), (experts, hidden)] * biases
    inputs = [
        draw((tokens, hidden)),
        indices,
        draw((tokens, k)) / 4,
        *(draw(s) / 12 for s in shapes),
    ]
    for x in float_tensors(inputs):
        x.requires_grad_()
    return inputs


def by_token(x, indices, weights, gate_up, down, gate_up_bias=None, down_bias=None, **options):
    # The zeros tie every input into the graph.
    zero = sum(
        t[:0].sum() for t in float_tensors([x, weights, gate_up, down, gate_up_bias, down_bias])
    )
    rows = [x.new_zeros(x.shape[1]) + zero for _ in range(len(x) + 1)]
    for t, chosen in enumerate(indices.tolist()):
        for j, e in enumerate(chosen):
            if 0 <= e < len(down):
                biases = [None if bias is None else bias[e] for bias in (gate_up_bias, down_bias)]
                product = oracle.gated_act(
                    F.linear(x[t], gate_up[e], biases[0]), **{"act": "silu"} | options
                )
                rows[t] = rows[t] + weights[t, j] * F.linear(product, down[e], biases[1])
    return torch.stack(rows)[:-1]


def outcome(function, inputs, **options):
    y = function(*inputs, **options)
    grad = Draw(y.device, torch.bfloat16, seed=1)(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, [x for x in float_tensors(inputs) if x.requires_grad], grad)


def poison_the_allocator(device):
    """So that memory which is read without having been written shows."""
    return [torch.full([2**n], math.nan, device=device) for n in range(6, 18) for _ in range(4)]


def assert_right(inputs, function=fusewise.gated_experts, **options):
    poison_the_allocator(inputs[0].device)
    found = outcome(function, inputs, **options)
    wide = [
        x.detach().cpu().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]
    # Each of the three steps, forward and backward, rounds once.
    unit = max(4 * torch.finfo(found[0].dtype).eps, 1e-12)
    for i, (ours, exact) in enumerate(zip(found, outcome(by_token, wide, **options), strict=True)):
        assert ours.shape == exact.shape
        assert (ours.cpu() - exact).norm() <= unit * exact.norm(), i
    return found


@each_dtype(FLOATS)
@pytest.mark.parametrize(
    "sizes", [{}, {"hidden": 10, "width": 3}, {"tokens": 1}, {"tokens": 300}], ids=str
)
def test_results_and_gradients(sizes, dtype, device):
    assert assert_right(make(device, dtype, **sizes))[0].dtype == dtype


@each_dtype([torch.bfloat16, F64])
def test_gpt_oss_biases_gate_and_transposed_weights(dtype, device):
    inputs = make(device, dtype, biases=True)
    inputs[3:5] = (w.detach().mT.contiguous().mT.requires_grad_() for w in inputs[3:5])
    found = assert_right(inputs, **OAI)
    assert [g.stride() for g in found[3:5]] == [w.stride() for w in inputs[3:5]]


@each_dtype([torch.bfloat16, F64])
@pytest.mark.parametrize("routing", ["one expert", "outside", "all outside", "no tokens"])
def test_skewed_routing(routing, dtype, device):
    inputs = make(device, dtype, tokens=0 if routing == "no tokens" else 37, biases=True)
    indices = inputs[1]
    if routing == "one expert":
        indices.fill_(4)
    else:
        indices[::2, 0], indices[::3, 2], indices[indices == 1] = 6, -1, 2**40
        indices += 100 * (routing == "all outside")
    _, _, of_weights, *of_experts = assert_right(inputs)
    assert not of_weights[(indices < 0) | (indices >= 6)].any()
    assert not any(gradient[1].any() for gradient in of_experts)


def test_nan_in_a_padding_row_stays_there(device):
    x, _, _, *experts = make(device, torch.bfloat16)
    logits = Draw(device)((37, 6))

    def run():
        weights, indices = fusewise.softmax_topk(logits, k=3)
        return fusewise.gated_experts(x, indices, weights, *experts)

    expected = run()
    logits[5] = math.nan
    found = run()
    assert found[5].isnan().all()
    assert torch.equal(found[:5], expected[:5]) and torch.equal(found[6:], expected[6:])


def test_each_input_alone_gets_its_gradient(device):
    inputs = make(device, biases=True)
    for trained in float_tensors(inputs):
        for x in float_tensors(inputs):
            x.requires_grad_(x is trained)
        assert_right(inputs)


def test_many_choices_and_many_experts(device):
    assert_right(make(device, torch.float32, tokens=3, experts=70, k=66))
    assert_right(make(device, torch.bfloat16, tokens=3, experts=1100, k=2))


@pytest.mark.parametrize("count", [1, 31, 1025, 70001])
def test_the_sort_is_stable(count, device):
    indices = Draw(device).integers((count, 2), 9).long()
    ends, places, pairs, tokens = torch.ops.fusewise._sort_by_expert(indices, 7)
    keys = torch.where((indices >= 0) & (indices < 7), indices, 7).flatten()
    assert torch.equal(pairs, keys.argsort(stable=True)) and torch.equal(tokens, pairs // 2)
    assert torch.equal(ends.long(), keys.bincount(minlength=8).cumsum(0)[:7])
    assert torch.equal(places.flatten(), torch.where(keys < 7, pairs.argsort(), -1))


def test_autocast_acts_as_on_linear(device):
    inputs = make(device, torch.float32, biases=True)
    with torch.autocast(device, torch.bfloat16):
        y = fusewise.gated_experts(*inputs)
    narrow = [x if i in (1, 2) else x.bfloat16() for i, x in enumerate(inputs)]
    assert_same_bits(y, fusewise.gated_experts(*narrow))
    y.sum().backward()
    assert all(x.grad.dtype == torch.float32 for x in float_tensors(inputs))


@pytest.mark.parametrize("retain_graph", [False, True])
def test_backward_frees_the_gates_input_before_the_largest_gradient(retain_graph, monkeypatch):
    y, is_held = fusewise.gated_experts(*make()), []
    packed = weakref.ref(y.grad_fn.saved_tensors[7].untyped_storage())
    weight_gradient = _experts._weight_gradient

    def watched(*arguments):
        is_held.append(packed() is not None)
        return weight_gradient(*arguments)

    monkeypatch.setattr(_experts, "_weight_gradient", watched)
    y.sum().backward(retain_graph=retain_graph)
    assert is_held == [True, retain_graph]


def unfused(*inputs):
    with fusewise.unfused():
        return fusewise.gated_experts(*inputs)


def checkpointed(*inputs):
    return checkpoint(fusewise.gated_experts, *inputs, use_reentrant=False)


@pytest.mark.parametrize("function", [unfused, checkpointed])
def test_other_routes(function, device):
    inputs = make(device, biases=True)
    inputs[1][0, 0] = -1
    assert_right(inputs, function)


@pytest.mark.compiles
@pytest.mark.parametrize("biases", [False, True])
def test_one_compiled_graph_serves_any_number_of_tokens(biases, device):
    torch.compiler.reset()
    compiled = torch.compile(fusewise.gated_experts, fullgraph=True, dynamic=True)
    assert_right(make(device, torch.bfloat16, biases=biases), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right(make(device, torch.bfloat16, tokens=50, biases=biases), compiled)


def test_higher_derivatives_vmap_and_export(device):
    x, indices, *others = make(device, tokens=4, experts=3, k=2, hidden=4, width=2, biases=True)

    class Experts(torch.nn.Module):
        def forward(self, x, *others):
            return fusewise.gated_experts(x, indices, *others)

    run, inputs = Experts(), (x, *others)
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)
    mapped = torch.vmap(lambda x: run(x, *others))(torch.stack([x, 2 * x]))
    torch.testing.assert_close(mapped[1], run(2 * x, *others))
    program = fusewise.decompose(torch.export.export(run, inputs))
    torch.testing.assert_close(program.module()(*inputs), run(*inputs))


@pytest.mark.cuda
def test_the_grouped_route_repeats_its_bits_without_synchronising():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch has no grouped kernel for this GPU")
    inputs = make("cuda", torch.bfloat16, tokens=3000, hidden=256, width=64, biases=True)
    grad = torch.randn_like(inputs[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        runs = [
            torch.autograd.grad(fusewise.gated_experts(*inputs), float_tensors(inputs), grad)
            for _ in range(2)
        ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(*runs)


@pytest.mark.huge
@pytest.mark.cuda
def test_more_than_two_to_the_31_gathered_elements():
    x, indices, weights, *experts = make(
        "cuda", torch.bfloat16, tokens=8, experts=8, k=8, hidden=8192, width=8
    )
    long = [t.detach().repeat(4100, 1) for t in (x, indices, weights)]
    long[0].requires_grad_()
    assert long[1].numel() * 8192 > 2**31
    found, expected = (
        fusewise.gated_experts(*given, *experts) for given in (long, (x, indices, weights))
    )
    torch.testing.assert_close(found[-8:], expected)
    gradients = [
        torch.autograd.grad(y, t, torch.ones_like(y))[0]
        for y, t in [(found, long[0]), (expected, x)]
    ]
    torch.testing.assert_close(gradients[0][-8:], gradients[1])


@pytest.mark.parametrize(
    ("position", "change", "says"),
    [
        (0, lambda x: x[None], r"x is \[1, 37, 32\], but must be \[tokens, hidden\]"),
        (1, torch.Tensor.int, "indices is torch.int32, but must be torch.int64"),
        (2, lambda x: x[:, :2], r"weights is \[37, 2\], but must be \[37, 3\]"),
        (3, lambda x: x[:, :16], r"gate_up is \[6, 16, 32\], but must be \[6, 32, 32\]"),
        (4, torch.Tensor.float, "down is torch.float32, but must be torch.float64 like x"),
        (6, lambda x: x.to("meta"), "down_bias is on meta, but must be on cpu like x"),
    ],
)
def test_errors_name_the_argument(position, change, says):
    inputs = make(biases=True)
    inputs[position] = change(inputs[position])
    with pytest.raises(RuntimeError, match=f"fusewise.gated_experts: {says}"):
        fusewise.gated_experts(*inputs)
    with pytest.raises(TypeError, match="dim is no gate option"):
        fusewise.gated_experts(*make(), dim=0)

"""The kernels of decoding against their ops: products of a few rows, and attention over a cache."""

import pytest
import torch
import torch.nn.functional as F

import fusewise
from fusewise import _C
from fusewise._products import decoding
from support.epilogue_checks import each_narrow_dtype
from support.model_checks import assert_close, randn

needs_tensor_cores = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0),
    reason="needs sm_80",
)


def operands(dtype, rows, depth, columns):
    def draw(seed, *shape):
        return randn(*shape, seed=seed, device="cuda", dtype=dtype)

    weights = [draw(1 + i, n, depth) / depth**0.5 for i, n in enumerate(columns)]
    return draw(0, rows, 1, depth), weights, [draw(9 + i, n) for i, n in enumerate(columns)]


def exact(x, weights, biases):
    layers = zip(weights, biases, strict=True)
    return [F.linear(x.double(), w.double(), None if b is None else b.double()) for w, b in layers]


def assert_rounded(found, expected):
    """To within a unit of the last place, or what float32 sums lose where terms cancel."""
    eps = torch.finfo(found[0].dtype).eps
    torch.testing.assert_close([t.double() for t in found], expected, rtol=eps, atol=2e-5)


@pytest.mark.cuda
@needs_tensor_cores
@each_narrow_dtype
@pytest.mark.parametrize("rows", [1, 2, 7, 8, 9, 16])
@pytest.mark.parametrize(
    ("depth", "columns"),
    [
        (8, [1]),
        (72, [5, 33, 16]),
        (2048, [64, 24]),
        (2056, [3900]),
        (6152, [48, 9, 17]),
        (64, [20001]),
    ],
)
def test_layers(dtype, rows, depth, columns):
    x, weights, biases = operands(dtype, rows, depth, columns)
    biases[0] = biases[0] if rows % 2 else None
    assert_rounded(_C.few_rows(x, weights, biases, None, None, None), exact(x, weights, biases))


GATES = [
    {},
    {"act": "gelu_tanh", "round_steps": True},
    {"act": "swish", "beta": 1.7, "limit": 1.0, "offset": 1.0, "swap": True},
]


@pytest.mark.cuda
@needs_tensor_cores
@each_narrow_dtype
@pytest.mark.parametrize("gate", GATES, ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(1, [100, 100]), (3, [42]), (12, [3000, 3000])])
def test_a_gate(dtype, gate, rows, columns):
    x, weights, biases = operands(dtype, rows, 264, columns)
    biases = biases if gate else [None] * len(columns)
    expected = fusewise.gated_act(*_C.few_rows(x, weights, biases, None, None, None), **gate)
    (found,) = _C.few_rows(x, weights, biases, gate, None, None)
    assert_rounded([found], [expected.double()])


@pytest.mark.cuda
@needs_tensor_cores
@each_narrow_dtype
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(("rows", "depth"), [(1, 4104), (2, 2048), (2, 72), (1, 8), (2, 8192)])
@pytest.mark.parametrize("options", [(1e-6, 0.0, True), (0.1, 1.0, False), None], ids=str)
def test_a_norm(dtype, adds, rows, depth, options):
    x, weights, biases = operands(dtype, rows, depth, [4400, 24])
    addend = x.flip(-1) * 3 if adds else None
    norm = (
        decoding.Norm(weights[0][0] + 1, *options) if options else decoding.Norm(None, 0, 0, False)
    )
    found = _C.few_rows(x, weights, biases, None, _C.Norm(*norm), addend)
    total = x + addend if adds else x
    expected = exact(fusewise.rms_norm(total, **norm._asdict()), weights, biases)
    assert_close(found[:2], [t.to(dtype) for t in expected])
    assert [torch.equal(t, total) for t in found[2:]] == [True] * adds


@pytest.mark.cuda
@needs_tensor_cores
def test_what_the_kernel_cannot_take_goes_to_cublas():
    x, (weight,), _ = operands(torch.bfloat16, 2, 64, [64])
    for rows, matrix in (
        (x.repeat(9, 1, 1), weight),
        (x, weight.T),
        (x[..., 1:57], weight[:, :56]),
        (x[..., :60], weight[:, :60]),
        (x.float(), weight.float()),
    ):
        assert _C.few_rows(rows, [matrix], [], None, None, None) is None
        assert_close(decoding.layers(rows, [matrix], [None]), [F.linear(rows, matrix)])
    assert _C.few_rows(x, [weight.requires_grad_()], [], None, None, None) is None


@pytest.mark.cuda
@needs_tensor_cores
def test_gated_mlp_of_a_few_rows_is_two_kernels():
    x, (gate, up), _ = operands(torch.bfloat16, 2, 64, [128, 128])
    down = gate.T.contiguous()
    (product,) = _C.few_rows(x, [gate, up], [], {}, None, None)
    (expected,) = _C.few_rows(product, [down], [], None, None, None)
    assert torch.equal(fusewise.gated_mlp(x, gate, up, down), expected)


def attention_inputs(device, dtype, heads, kv_heads, width, slots, position):
    def draw(seed, *shape):
        return randn(*shape, seed=seed, device=device, dtype=dtype)

    packed = draw(0, 3, 1, heads + 2 * kv_heads, width).transpose(1, 2)
    keys, values = draw(1, 2, 3, kv_heads, slots, width)
    keys[:, :, position:] = values[:, :, position:] = torch.nan
    visible = torch.ones(3, max(slots, position + 1), dtype=torch.bool, device=device)
    visible[1, : position * 2 // 3] = visible[2, 1:position:3] = False
    counters = torch.zeros(3, heads, dtype=torch.int32, device=device)
    cache = decoding.LayerCache(
        keys, values, torch.tensor(position, device=device), visible, counters
    )
    return *packed.split([heads, kv_heads, kv_heads], 1), cache


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width"),
    [(2, 2, 8), (4, 2, 64), (6, 2, 96), (7, 1, 128), (4, 1, 256), (2, 1, 12)],
)
@pytest.mark.parametrize(
    ("slots", "position"), [(8, 0), (256, 100), (2048, 1500), (16384, 9000), (300, 1000), (1, 5)]
)
def test_attention(device, dtype, heads, kv_heads, width, slots, position):
    query, key, value, cache = attention_inputs(
        device, dtype, heads, kv_heads, width, slots, position
    )
    seen = torch.arange(max(0, position + 1 - slots), position + 1, device=device)
    keys, values = (
        torch.cat([old[:, :, seen[:-1] % slots], new], 2).double()
        for old, new in ((cache.keys, key), (cache.values, value))
    )
    mask = cache.visible[:, None, None, seen]
    expected = F.scaled_dot_product_attention(
        query.double(), keys, values, mask, scale=0.2, enable_gqa=True
    )
    for _ in range(2):
        found = decoding.attention(query, key, value, cache, 0.2, None)
        assert_close(found, expected.transpose(1, 2).to(dtype))
    assert_close([t[:, :, seen % slots].double() for t in cache[:2]], [keys, values])
    assert not cache.finished.any()


@pytest.mark.cuda
@needs_tensor_cores
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (8, 2)])
@pytest.mark.parametrize("position", [0, 20001, 32767])
def test_a_long_context_without_padding_has_torchs_attention(heads, kv_heads, position):
    *token, cache = attention_inputs("cuda", torch.bfloat16, heads, kv_heads, 64, 32768, position)
    cache.visible.fill_(True)
    other = decoding.LayerCache(*map(torch.clone, cache[:-1]), is_padded=False)
    assert decoding._suits_flash_attention(other)
    assert not decoding._suits_flash_attention(cache)
    found, expected = (decoding.attention(*token, each, 0.2, None) for each in (other, cache))
    assert_close(found, expected)
    torch.testing.assert_close(other[:2], cache[:2], rtol=0, atol=0, equal_nan=True)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("columns", "interleaved"), [(96, False), (32, False), (64, True), (24, False)]
)
@pytest.mark.parametrize("options", [None, (1e-6, 0.0, True), (0.1, 1.0, False)], ids=str)
def test_attention_with_a_rotation_and_a_soft_cap(dtype, columns, interleaved, options):
    query, key, value, cache = attention_inputs("cuda", dtype, 6, 2, 96, 512, 400)
    other = decoding.LayerCache(*map(torch.clone, cache[:-1]))
    angles, weights = (
        randn(3, 1, 1, columns, device="cuda"),
        randn(2, 96, device="cuda", dtype=dtype),
    )
    norms = [options and decoding.Norm(weight, *options) for weight in weights]
    rotation = decoding.Rotation(
        angles.cos().to(dtype), angles.sin().to(dtype), interleaved, *norms
    )
    turned = [
        decoding._rotated(x, rotation, norm) for x, norm in zip((query, key), norms, strict=True)
    ]
    found = decoding.attention(query, key, value, cache, 0.2, 3.0, rotation)
    assert_close(found, decoding.attention_in_steps(*turned, value, other, 0.2, 3.0))
    assert_close(cache.keys[:, :, :401], other.keys[:, :, :401])

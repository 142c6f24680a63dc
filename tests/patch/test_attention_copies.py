"""Copies of Q, K and V are left out where only attention would have read them."""

import pytest
import torch
from both_ways import backward, both_ways, tokens
from patched_runs import patched
from written import WIDTH, assert_same, block, data, filled

HEADS = """
    q = self.a(x).view(2, 6, 2, 8).transpose(1, 2).contiguous()
    k = self.b(y).view(2, 6, 2, 8).transpose(1, 2).contiguous()
    v = self.c(y).view(2, 6, 2, 8).transpose(1, 2).contiguous()
"""
ATTEND = "F.scaled_dot_product_attention(q, k, v)"
MERGED = f"self.down({ATTEND}.transpose(1, 2).reshape(2, 6, 16))"


def copies(module, *inputs, **keywords):
    with torch.profiler.profile() as profile:
        module(*inputs, **keywords)
    return sum(event.name == "aten::contiguous" for event in profile.events())


def left_out(module, *inputs, **keywords):
    return copies(module, *inputs, **keywords) - copies(patched(module), *inputs, **keywords)


def attention(heads, rest):
    module = block(f"{heads}    {rest}")
    module.b.bias.requires_grad_(False)  # That gradient is only rounding error.
    return module


@pytest.mark.parametrize(
    ("rest", "count"),
    [
        (f"return {MERGED}", 3),
        (f"return {MERGED.replace('q, k, v', 'query=q, key=k, value=v, is_causal=True')}", 3),
        (f"return {MERGED.replace('q, k, v', 'key=k, query=q, value=v')}", 0),
        (f"return {ATTEND}.permute(0, 2, 1, 3).contiguous().view(2, 6, 16)", 4),
        (f"return {ATTEND}", 2),
        (f"return {ATTEND}.transpose(1, 2)", 2),
        (f"return self.down({ATTEND}.view(2, 6, 16))", 2),
        (f"return {MERGED}, k", 2),
        (f"return {MERGED} + v.view(2, 6, 16)", 2),
        (f"h = {MERGED}\n    return h * k.stride(1)", 2),
    ],
)
def test_only_copies_that_nothing_else_sees(rest, count):
    def strides(module):
        result = module(*data())
        return [y.stride() for y in (result if type(result) is tuple else [result])]

    module = attention(HEADS, rest)
    assert left_out(module, *data()) == count
    assert strides(patched(module)) == strides(module)
    assert_same(module)


@pytest.mark.parametrize(
    "value",
    [
        "self.c(y).view(2, 6, 8, 2).permute(0, 3, 1, 2)",
        "self.packed(y).view(2, 6, 2, 16)[..., 1:9].transpose(1, 2)",
        "self.c(y)[:, None, :, :8].expand(2, 2, 6, 8)",
    ],
    ids=["strided columns", "misaligned", "expanded"],
)
def test_a_layout_that_a_kernel_might_refuse(value):
    module = attention(
        HEADS.rpartition("v =")[0] + f"v = {value}.contiguous()\n", f"return {MERGED}"
    )
    assert left_out(module, *data()) == 2
    assert_same(module)


def test_a_source_that_is_changed_later():
    heads = HEADS.replace("self.c(y)", "y").replace("self.b(y)", "self.b(x)")
    module = attention(heads, f"h = {MERGED}\n    y.data_ptr()\n    y.mul_(2)\n    return h")
    assert left_out(module, *data()) == 2
    assert_same(module)


@pytest.fixture
def whisper():
    modeling = pytest.importorskip("transformers.models.whisper.modeling_whisper")
    config = modeling.WhisperConfig(attn_implementation="sdpa")
    return filled(modeling.WhisperAttention(WIDTH, 2, layer_idx=0, config=config))


@pytest.mark.parametrize("is_cross", [False, True])
def test_whisper(whisper, is_cross):
    def use(module):
        x = tokens()
        y, weights = module(x, tokens(seed=1) if is_cross else None)
        return y.stride(), weights, backward(module, y, x)

    both_ways(whisper, use)
    # The fourth is that of the result, which comes in the order of Q.
    assert left_out(whisper, *data(1 + is_cross)) == 4


def test_a_cache_gets_copies(whisper):
    from transformers import DynamicCache

    seen = []

    class Cache(DynamicCache):
        def update(self, keys, values, *args, **keywords):
            seen.append(keys.is_contiguous() and values.is_contiguous())
            return keys, values

    patched(whisper)(tokens(), None, Cache())
    assert seen == [True]


@pytest.mark.parametrize("change", ["implementation", "registry", "torch"])
def test_other_attention_gets_copies(whisper, change, monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    module, seen = patched(whisper), []
    module(tokens())

    def kernel(q, k, v, *args, **keywords):
        seen.append(all(t.is_contiguous() for t in (q, k, v)))
        return q

    def interface(module, *args, **keywords):
        return kernel(*args).transpose(1, 2), None

    if change == "torch":
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", kernel)
    else:
        name = "sdpa" if change == "registry" else "own"
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, name, interface)
        module.config._attn_implementation = name
    module(tokens())
    assert seen == [True]


def test_whisper_compiles_whole(whisper):
    compiled = torch.compile(patched(whisper), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(tokens())[0], whisper(tokens())[0])

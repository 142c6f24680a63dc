"""Under autocast, what makes Q and K gives them attention's dtype, if nothing else sees them."""

import pytest
import torch
from both_ways import ROTATE, both_ways
from patched_runs import batch, patched
from torch.utils._python_dispatch import TorchDispatchMode
from written import block, data

from support.model_checks import assert_close, randn
from support.tiny_models import tiny

HEADS = """
    cos, sin = y[0, :, :8], y[1, :, :8]
    q = rotate(self.a(x).view(2, 6, 2, 8).transpose(1, 2), cos.detach(), sin.detach())
    k = self.of_keys(x.view(2, 2, 6, 8))
    v = self.c(x).view(2, 6, 2, 8).transpose(1, 2)
"""
ATTEND = "F.scaled_dot_product_attention(q, k, v)"


class Narrowings(TorchDispatchMode):
    """Counts PyTorch's casts of heads from float32."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten._to_copy.default and result.ndim == 4:
            self.count += (args[0].dtype, result.dtype) == (torch.float32, torch.bfloat16)
        return result


def casts(device, call, *inputs, **keywords):
    with torch.autocast(device, torch.bfloat16), Narrowings() as narrowings:
        call(*inputs, **keywords)
    return narrowings.count


@pytest.mark.parametrize(
    ("rest", "left"),
    [
        (f"return {ATTEND}", 0),
        (f"return {ATTEND} + q", 1),
        (f"return {ATTEND}.to(k.dtype)", 1),
        (f"h = {ATTEND}\n    self.kept = q, k\n    return h + self.kept[0]", 2),
    ],
)
def test_only_casts_of_what_nothing_else_sees(device, rest, left):
    module = block(f"{HEADS}    {rest}", ROTATE, of_keys=torch.nn.LayerNorm(8)).to(device)
    module.of_keys.bias.requires_grad_(False)  # That gradient is only rounding error.
    inputs = [x.to(device) for x in data()]

    def use(module, autocasts=True):
        with torch.autocast(device, torch.bfloat16, enabled=autocasts):
            y = module(*inputs)
        return [y, *torch.autograd.grad(y.square().sum(), [module.a.weight, module.of_keys.weight])]

    both_ways(module, use, torch.bfloat16)
    both_ways(module, lambda module: use(module, autocasts=False))
    assert casts(device, patched(module), *inputs) == left


def test_rows_that_a_position_bias_masks_whole():
    pytest.importorskip("transformers")
    stock = "from transformers.integrations.sdpa_attention import sdpa_attention_forward as attend"
    rest = "return attend(self, q, k, v, self.mask, position_bias=self.bias)[0]"
    mask = torch.ones(2, 1, 6, 6, dtype=torch.bool).tril(-2)
    parts = {"of_keys": torch.nn.LayerNorm(8), "mask": mask, "bias": randn(1, 2, 6, 6)}
    use = torch.autocast("cpu", torch.bfloat16)(lambda module: module(*data()))
    assert both_ways(block(f"{HEADS}    {rest}", ROTATE + stock, **parts), use)["rope"] == 1


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3", "phi3"])
def test_a_float32_model(device, family, is_padded):
    patched(tiny(family, device).bfloat16())  # Its plans must not stand in.
    model, inputs = tiny(family, device), batch(device)
    if is_padded:
        inputs["attention_mask"] = (inputs["labels"] >= 0).long()
    twin = patched(model)
    assert casts(device, twin, **inputs) == 0 < casts(device, model, **inputs)
    with torch.autocast(device, torch.bfloat16):
        found, expected = (each(**inputs).logits[:, 3:] for each in (twin, model))
    assert_close(found, expected)


def test_a_cache_gets_float32_keys(device):
    model, inputs = tiny("llama", device), batch(device) | {"use_cache": True}
    with torch.autocast(device, torch.bfloat16):
        caches = [each(**inputs).past_key_values for each in (patched(model), model)]
    assert_close(*(cache.layers[0].keys for cache in caches), torch.bfloat16)
    assert caches[0].layers[0].keys.dtype is torch.float32


@pytest.mark.compiles
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_a_model_that_is_cast_after_patch_is_fused_for_a_compiler(dtypes):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    model = patched(tiny("llama").to(dtypes[0])).to(dtypes[1])
    torch.compile(model, backend=backend)(**batch())
    assert "".join(graphs).count("fusewise.rope") == 4

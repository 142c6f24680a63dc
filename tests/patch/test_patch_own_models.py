"""Models that no library knows, in the styles of nanoGPT and of torchtitan."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from written import assert_same, ours

import fusewise
from support.tiny_models import HIDDEN, INNER, LENGTH, VOCABULARY, randomize, token_ids

HEADS, LAYERS = 4, 2
HEAD = HIDDEN // HEADS


def attend(q, k, v):
    y = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
    return y.transpose(1, 2).flatten(2)


class OptionalBiasNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(HIDDEN)), None

    def forward(self, input):
        return F.layer_norm(input, self.weight.shape, self.weight, self.bias, 1e-5)


class PackedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x):
        return self.out(attend(*self.qkv(x).unflatten(-1, (3, HEADS, HEAD)).unbind(2)))


class GeluMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(HIDDEN, INNER), nn.Linear(INNER, HIDDEN)
        self.gelu, self.dropout = nn.GELU(), nn.Dropout(0.1)

    def forward(self, x):
        x = self.up(x)
        x = self.gelu(x)
        x = self.down(x)
        return self.dropout(x)


class GptBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn = OptionalBiasNorm(), PackedAttention()
        self.ln_2, self.mlp = OptionalBiasNorm(), GeluMlp()

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        x = x + self.mlp(self.ln_2(x))
        return x


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, HIDDEN), nn.Embedding(LENGTH, HIDDEN)
        self.blocks = nn.ModuleList(GptBlock() for _ in range(LAYERS))
        self.norm, self.head = OptionalBiasNorm(), nn.Linear(HIDDEN, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.size(1)))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def rotate(q, k, turns):
    q_pairs = torch.view_as_complex(q.float().reshape(*q.shape[:-1], -1, 2))
    k_pairs = torch.view_as_complex(k.float().reshape(*k.shape[:-1], -1, 2))
    turns = turns.view(1, q.shape[1], 1, -1)
    q_out = torch.view_as_real(q_pairs * turns).flatten(3)
    k_out = torch.view_as_real(k_pairs * turns).flatten(3)
    return q_out.type_as(q), k_out.type_as(k)


class RotaryAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(HIDDEN, HIDDEN, False) for _ in range(4))

    def forward(self, x, turns):
        shape = (*x.shape[:2], HEADS, HEAD)
        q, k, v = self.wq(x), self.wk(x), self.wv(x)
        q, k = rotate(q.view(shape), k.view(shape), turns=turns)
        return self.wo(attend(q, k, v.view(shape)))


class SwiGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3 = nn.Linear(HIDDEN, INNER, False), nn.Linear(HIDDEN, INNER, False)
        self.w2 = nn.Linear(INNER, HIDDEN, False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class TitanBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(HIDDEN, 1e-5), RotaryAttention()
        self.ffn_norm, self.feed_forward = nn.RMSNorm(HIDDEN, 1e-5), SwiGlu()

    def forward(self, x, turns):
        h = x + self.attention(self.attention_norm(x), turns)
        return h + self.feed_forward(self.ffn_norm(h))


class Titan(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleDict({str(i): TitanBlock() for i in range(LAYERS)})
        self.norm, self.output = nn.RMSNorm(HIDDEN, 1e-5), nn.Linear(HIDDEN, VOCABULARY, False)
        angles = torch.outer(torch.arange(LENGTH), 0.3 ** torch.arange(HEAD // 2))
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def forward(self, ids):
        h = self.tokens(ids)
        for layer in self.layers.values():
            h = layer(h, self.turns)
        return self.output(self.norm(h))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("cls", "fused", "adds"),
    [
        (Gpt, {"layer_norm": 1, "add_layer_norm": 4, "bias_act": 2}, 1),
        (Titan, {"rms_norm": 1, "add_rms_norm": 4, "gated_act": 2, "rope": 4}, 0),
    ],
)
def test_no_add_of_a_block_is_left(cls, fused, adds, dtype):
    model = randomize(cls()).to(dtype)
    ops = assert_same(model, [token_ids()])
    assert ours(ops) == fused
    assert sum(count for name, count in ops.items() if name not in fused) == ops["aten.add"] == adds
    in_training = assert_same(model.train(), [token_ids()])
    # The MLP's dropout takes in the add that ends its block.
    with_dropout = {"layer_norm": 3, "add_layer_norm": 2, "_draw_dropout": 2, "_dropout": 2}
    assert ours(in_training) == fused | (with_dropout if cls is Gpt else {})
    assert in_training["aten.add"] == adds
    assert not fusewise.patch(model).left

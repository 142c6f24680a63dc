"""Records what a release promises: its interface, and files that users store with it.

    python tests/released/record.py tests/released/VERSION

Run it once for each release, with that release installed beside the oldest supported torch. A
folder's files never change afterwards; test_released.py holds every later version to them.
"""

import inspect
import re
import sys
from pathlib import Path

import torch
from typing_extensions import is_typeddict

import fusewise


def schemas():
    """Of the public ops. No stored program holds a private one."""
    found = torch._C._jit_get_all_schemas()
    return sorted(str(schema) for schema in found if re.match("fusewise::[^_]", schema.name))


def signatures():
    """Of every public function and class, without annotations."""
    lines = []
    for module in (fusewise, fusewise.nn, fusewise.reference):
        for name in module.__all__:
            member = getattr(module, name)
            # A type that is only for annotations has no signature.
            if inspect.isfunction(member) or (inspect.isclass(member) and not is_typeddict(member)):
                parameters = inspect.signature(member).parameters.values()
                bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
                lines.append(f"{module.__name__}.{name}{bare}")
    return sorted(lines)


class EveryFamily(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = fusewise.nn.RMSNorm(16)
        self.mlp = fusewise.nn.GatedMLP(16, 8, act="gelu_tanh", limit=3.0)
        self.bias = torch.nn.Parameter(torch.zeros(16))
        self.weight = torch.nn.Parameter(torch.zeros(16, 16))
        self.gate_up = torch.nn.Parameter(torch.zeros(16, 16, 16))
        self.down = torch.nn.Parameter(torch.zeros(16, 16, 8))

    def forward(self, x):
        """Several results, so that no op's effect shrinks below the tests' tolerance."""
        y, h = fusewise.add_layer_norm(fusewise.layer_norm(x, self.bias), x, gate=self.bias)
        y = fusewise.rms_norm_rope(fusewise.rope(y, h.cos(), h.sin()), x.cos(), x.sin())
        weights, indices = fusewise.softmax_topk(x, k=2)
        image, options = x.view(5, 4, 4), {"class_weight": self.bias.detach().exp(), "z_loss": 0.1}
        return (
            self.chain(x),
            fusewise.gated_rms_norm(y, x),
            fusewise.linear_act(x, self.weight, self.bias),
            fusewise.cross_entropy(x, indices[:, 0]),
            fusewise.linear_cross_entropy(x, self.weight, indices[:, 1]),
            *fusewise.cross_entropy_argmax(x, indices[:, 0], **options),
            fusewise.channel_rms_norm(fusewise.group_norm(image, 2, act="silu")),
            fusewise.gated_experts(x / 4, indices, weights, self.gate_up, self.down),
        )

    def chain(self, x):
        y, h = self.norm(self.mlp(self.norm(x)), x)
        y = fusewise.addcmul(h, fusewise.bias_act(y, self.bias, act="silu"), fusewise.mul(x, 0.5))
        weights, _ = fusewise.sigmoid_topk(y, self.bias, k=2)
        mixed = fusewise.multi_add(y.view(-1, 2, 8), fusewise.normalize_sum(weights))
        _, scale = fusewise.act_quant(mixed.detach(), act="relu", gated=True)
        return fusewise.swiglu(fusewise.gelu(mixed, "tanh")) * scale


def layers():
    """Modules that `patch` changes, among modules of `fusewise.nn`."""
    from timm.layers.mlp import SwiGLU
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    config = LlamaConfig(hidden_size=16, intermediate_size=8, num_attention_heads=2)
    return torch.nn.Sequential(
        LlamaRMSNorm(16),
        LlamaMLP(config),
        torch.nn.GELU(),
        SwiGLU(16, 8),
        fusewise.nn.RMSNorm(16, weight_offset=1.0),
        fusewise.nn.GatedMLP(16, 8, bias=True, packed=True, act="swish", beta=1.5),
        fusewise.nn.LeakyReLU(0.2),
        fusewise.nn.GatedAct("gelu", interleaved=True),
        fusewise.nn.SwiGLUOAI(),
    )


def with_options():
    """A model whose pickle holds every option of `patch`."""
    sizes = (16, 32), (32, 16)
    first, second = (torch.nn.Linear(*each, dtype=torch.bfloat16) for each in sizes)
    model = torch.nn.Sequential(first, torch.nn.GELU(), second)
    fusewise.patch(model, keep_logits=False, graphs=True, fp8="always")
    return model


def _with_random_weights(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def record(folder):
    folder.mkdir()
    (folder / "schemas.txt").write_text("\n".join(schemas()) + "\n")
    (folder / "signatures.txt").write_text("\n".join(signatures()) + "\n")

    torch.manual_seed(0)
    x = torch.randn(5, 16)
    program = torch.export.export(_with_random_weights(EveryFamily()), (x,))
    # These would hold the paths of the machine that recorded them.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program.pt2")

    model = _with_random_weights(layers())
    replaced = list(fusewise.patch(model).replaced)
    torch.save(model, folder / "patched_model.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")
    with torch.no_grad():
        expected = {"x": x, "program": program.module()(x), "model": model(x), "replaced": replaced}
        torch.save(model := with_options(), folder / "with_options.pt")
        expected["with_options"] = model(x.bfloat16())
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    record(Path(sys.argv[1]))

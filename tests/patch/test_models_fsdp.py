"""The functions with a matrix product, and a patched model, under FSDP2."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

import fusewise
from support.model_checks import FusedCalls, assert_close, count_saved, randn
from support.tiny_models import FAMILIES, HIDDEN, INNER, TOKENS, logits, randomize, tiny


def join_group(folder, rank, ranks, device):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    return init_device_mesh(device, (ranks,))


@pytest.fixture
def mesh(device, tmp_path):
    yield join_group(tmp_path, 0, 1, device)
    dist.destroy_process_group()


def gradients(model):
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    return [g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads]


def check_gated_mlps(mesh, case):
    rank, ranks, device = mesh.get_rank(), mesh.size(), mesh.device_type
    mlps = [fusewise.nn.GatedMLP(HIDDEN, INNER, bias=True) for _ in range(2)]
    whole = randomize(torch.nn.Sequential(*mlps)).to(device)
    whole[1].down_proj.requires_grad_(case != "frozen")
    sharded = copy.deepcopy(whole)
    precision = torch.bfloat16 if case == "bfloat16" else torch.float32
    units = [mlp.down_proj for mlp in sharded] if case == "each projection" else []
    for unit in [*units, *sharded, sharded]:
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(precision))

    x = randn(ranks, TOKENS, HIDDEN, device=device)
    for _ in range(2):
        sharded(x[rank]).float().square().mean().backward()
        with fusewise.unfused():
            whole(x).square().mean().backward()
    assert_close(gradients(sharded), gradients(whole), precision)
    kept = 3 if case == "each projection" else 2
    assert count_saved(sharded, x[rank], size=TOKENS * INNER) == 2 * kept


class ExpertsAndLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(HIDDEN, 4)
        self.gate_up = torch.nn.Parameter(torch.empty(4, 2 * INNER, HIDDEN))
        self.down = torch.nn.Parameter(torch.empty(4, HIDDEN, INNER))
        self.head = torch.nn.Parameter(torch.empty(TOKENS, HIDDEN))

    def forward(self, x):
        weights, indices = fusewise.softmax_topk(self.router(x), k=2)
        x = fusewise.gated_experts(x, indices, weights, self.gate_up, self.down)
        return fusewise.linear_cross_entropy(x, self.head, torch.arange(TOKENS, device=x.device))


def check_experts_and_loss(mesh):
    whole = randomize(ExpertsAndLoss()).to(mesh.device_type)
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh, reshard_after_forward=True)
    x = randn(mesh.size(), TOKENS, HIDDEN, device=mesh.device_type)
    for _ in range(2):
        sharded(x[mesh.get_rank()]).backward()
        with fusewise.unfused():
            torch.stack([whole(part) for part in x]).mean().backward()
    assert_close(gradients(sharded), gradients(whole))


def test_experts_and_loss(mesh):
    check_experts_and_loss(mesh)


CASES = ["plain", "frozen", "bfloat16", "each projection"]


@pytest.mark.parametrize("case", CASES)
def test_gated_mlp(mesh, case):
    check_gated_mlps(mesh, case)


def run_rank(rank, folder):
    torch.set_num_threads(1)
    mesh = join_group(folder, rank, 2, "cpu")
    for case in CASES:
        check_gated_mlps(mesh, case)
    check_experts_and_loss(mesh)
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_patched_model(mesh, device, patch_first):
    whole, sharded = tiny("llama", device), tiny("llama", device)
    layers = sharded.model.layers
    if patch_first:
        fusewise.patch(sharded)
    for unit in [layers[0].mlp, *layers, sharded]:
        fully_shard(unit, mesh=mesh)
    assert not fusewise.patch(sharded).left

    with FusedCalls() as calls:
        y = logits(sharded)
    # A layer's hooks must see its input and its result whole.
    assert calls == FAMILIES["llama"][2] | {"add_rms_norm": 2, "rms_norm": 3}
    y.square().mean().backward()
    logits(whole).square().mean().backward()
    assert_close(gradients(sharded), gradients(whole))

    fusewise.unpatch(sharded)
    assert isinstance(layers[0].mlp, FSDPModule)
    with FusedCalls() as calls:
        assert_close(logits(sharded), logits(whole))
    assert not calls

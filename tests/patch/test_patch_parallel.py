"""Patched models under FSDP2, and under transformers' tensor and expert parallel plans."""

import functools
import os
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from patched_runs import assert_layers_fused, assert_same_gradients, batch, loss_op, patched, step
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import fusewise
from support.model_checks import FusedCalls, assert_close
from support.ranks import on_two_ranks
from support.tiny_models import tiny

transformers = pytest.importorskip("transformers")

SAVED = ["llama", "qwen3", "qwen3-moe", "gpt-oss"]


def check_fsdp(mesh, folder, family, head, patch_first, keep_logits):
    def shard(model):
        embedding, tail = model.model.embed_tokens, [model.model.norm, model.lm_head]
        units = {
            "in the root": [],
            "own unit": [model.lm_head],
            "as accelerate": [embedding, tail],
            "tied, as accelerate": [[tail[0], embedding, tail[1]]],
        }[head]
        if head.startswith("tied"):
            model.lm_head.weight = embedding.weight
        for unit in (*model.model.layers, *units):
            fully_shard(unit, mesh=mesh, reshard_after_forward=type(unit) is not list)
        return fully_shard(model, mesh=mesh)

    model = shard(patched(tiny(family), keep_logits=keep_logits) if patch_first else tiny(family))
    if not patch_first:
        fusewise.patch(model, keep_logits=keep_logits)
    original, inputs = shard(tiny(family)), batch(seed=mesh.get_rank())
    # The second step starts from weights that were gathered and freed.
    for _ in range(2):
        expected, expected_gradients = step(original, inputs)
        found, found_gradients = step(model, inputs)
    with FusedCalls() as calls:
        step(model, inputs)

    assert_close(found.loss, expected.loss)
    assert_same_gradients(found_gradients, expected_gradients)
    assert_layers_fused(calls)
    assert_close(found.logits, expected.logits if keep_logits else None)
    assert calls[loss_op(keep_logits)], calls


def check_fsdp_in_bfloat16(mesh, folder, family):
    """The policy would round a loss that the head returned."""

    def outcome(model):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
        fully_shard(model.get_output_embeddings(), mesh=mesh, mp_policy=policy)
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        return step(model, batch(seed=mesh.get_rank()))

    model = tiny(family, tie_word_embeddings=False)
    found, gradients = outcome(patched(model, keep_logits=False))
    expected, expected_gradients = outcome(model)
    assert found.logits is None
    assert_close(found.loss, expected.loss, torch.bfloat16)
    head = next(
        name for name, p in model.named_parameters() if p is model.get_output_embeddings().weight
    )
    assert_close(gradients[head], expected_gradients[head], torch.bfloat16)


def load_in_parallel(folder, plan):
    config = transformers.distributed.DistributedConfig
    if plan == "tensor":
        options = {}
    elif hasattr(config, "ep_size"):
        options = {"ep_size": 2}
    else:
        options = {"enable_expert_parallel": True}
    # With a CUDA build of torch, transformers would ask for a GPU for each rank.
    with mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")):
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=config(tp_size=2, **options)
        )


def check_plan(mesh, folder, family, plan, keep_logits):
    original, model = (load_in_parallel(folder / family, plan) for _ in range(2))
    sharded = [name for name, p in model.named_parameters() if isinstance(p, DTensor)]
    assert any(("experts" if plan == "expert" else "q_proj") in name for name in sharded)
    fusewise.patch(model, keep_logits=keep_logits)

    expected, expected_gradients = step(original, batch())
    found, found_gradients = step(model, batch())
    # Without gradients, transformers takes another path through the sharded layers.
    with torch.no_grad():
        expected_logits = original.eval()(**batch()).logits
        with FusedCalls() as calls:
            found_logits = model.eval()(**batch()).logits

    assert_close(found.loss, expected.loss)
    assert_same_gradients(found_gradients, expected_gradients)
    assert_close(found_logits, expected_logits)
    if keep_logits or "lm_head.weight" in sharded:
        assert_close(found.logits, expected.logits)
    # Sharded experts run the forward that transformers wrapped, so their gate may stay unfused.
    assert_layers_fused(calls, gates=2 - sum(n.endswith("experts.down_proj") for n in sharded))


CASES = [
    (check_fsdp, "llama", "in the root", True, True),
    (check_fsdp, "llama", "in the root", True, False),
    (check_fsdp, "llama", "own unit", True, False),
    (check_fsdp, "llama", "as accelerate", True, False),
    (check_fsdp, "llama", "tied, as accelerate", False, False),
    (check_fsdp_in_bfloat16, "llama"),
    (check_fsdp_in_bfloat16, "bert"),
    (check_fsdp, "qwen3", "own unit", False, True),
    (check_fsdp, "qwen3-moe", "in the root", False, False),
    (check_plan, "llama", "tensor", False),
    (check_plan, "qwen3", "tensor", True),
    (check_plan, "qwen3-moe", "tensor", False),
    (check_plan, "qwen3-moe", "expert", True),
    (check_plan, "gpt-oss", "expert", False),
]


def run_cases(folder, mesh):
    """Each check asserts only after its last collective, so a failure leaves the ranks in step."""
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    for number, (check, *arguments) in enumerate(CASES):
        outcome = "passed"
        try:
            check(mesh, folder, *arguments)
        except AssertionError:
            outcome = traceback.format_exc()
        (folder / f"{number}.{rank}").write_text(outcome)


def test_on_two_ranks(tmp_path):
    """Starting the ranks takes seconds, so one pair runs all the cases."""
    for family in SAVED:
        # The head's rows are split evenly.
        tiny(family, vocab_size=98).save_pretrained(tmp_path / family)
    on_two_ranks(tmp_path, functools.partial(run_cases, tmp_path))
    failures = [
        f"{check.__name__}{tuple(arguments)} on rank {rank}:\n{outcome}"
        for number, (check, *arguments) in enumerate(CASES)
        for rank in range(2)
        if (outcome := (tmp_path / f"{number}.{rank}").read_text()) != "passed"
    ]
    assert not failures, "\n".join(failures)

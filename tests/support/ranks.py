"""Runs checks on two gloo ranks that talk over loopback."""

import datetime
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def _rank(rank, store, checks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, 2),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(minutes=2),
    )
    mesh = init_device_mesh("cpu", (2,))
    for check in checks:
        check(mesh)
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(folder, *checks):
    """Calls each `check(mesh)` on both ranks. Starting them takes seconds, so they are shared."""
    torch.multiprocessing.spawn(_rank, (str(folder / "store"), checks), nprocs=2)

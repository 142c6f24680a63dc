"""What only real graphs can get wrong: streams, failed captures, memory and the policy's clock."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from twins import CALLS, WIDTH, Block, Net, Twins, around, rows, train

import fusewise
from fusewise._graphs import gpu
from support.model_checks import assert_close

pytestmark = pytest.mark.cuda


@pytest.fixture
def cuda(device):
    return device if device == "cuda" else pytest.skip("the simulation has none of this")


def test_a_gigabyte_takes_between_a_tenth_and_a_hundred_milliseconds_to_copy(cuda):
    assert 1e-4 < gpu.gpu_of(torch.device(cuda, 0)).seconds_to_copy(10**9) < 0.1


def _waits(self, forward, x):
    y = forward(x)
    torch.cuda.current_stream().synchronize()
    return y


def _forks(self, forward, x, joins=False):
    y, side = forward(x), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        doubled = y * 2
    if joins:
        torch.cuda.current_stream().wait_stream(side)
    return doubled if joins else y


FAILING = {
    "a wait": _waits,
    "a stream that is not joined": _forks,
    "a size from the data": lambda self, forward, x: forward(x) * x.sign().unique().sum(),
    "a list": lambda self, forward, x: forward(x) * x.tolist()[0][0],
    "the generator of the host": lambda self, forward, x: forward(x) * torch.rand(()),
}


@pytest.mark.parametrize("body", FAILING.values(), ids=FAILING)
def test_a_failed_capture_leaves_everything_usable(cuda, body):
    twins, stream = (
        Twins(around(body, dropout=0.3, statistics=True), cuda),
        torch.cuda.current_stream(),
    )
    twins.repeat(train, 2 * CALLS)
    assert set(twins.report.recorded) == {"blocks.0", "blocks.1"}
    assert torch.cuda.current_stream() == stream
    assert not torch.cuda.is_current_stream_capturing()
    assert Twins(Net(dropout=0.3), cuda).repeat(train) == CALLS - 2


def test_a_tensor_on_the_host_counts_by_value(cuda):
    twins, scale = Twins(Net(), cuda), torch.tensor(2.0)
    for _ in range(2):
        assert twins.repeat(lambda model, x: model(x, scale)) == CALLS - 2
        scale.add_(1)


def test_a_model_with_a_side_stream_of_its_own(cuda):
    assert Twins(around(lambda *given: _forks(*given, joins=True)), cuda).repeat(train) == CALLS - 2


def test_calls_on_streams_that_do_not_wait_for_each_other(cuda):
    twins, streams = Twins(Net(), cuda), [torch.cuda.Stream() for _ in range(2)]
    inputs, results = [rows(cuda, seed=seed) for seed in range(20)], []
    torch.cuda.synchronize()
    with torch.no_grad():
        for number, x in enumerate(inputs):
            with torch.cuda.stream(streams[number % 2]):
                torch.cuda._sleep(10**6 * (number % 3))
                results.append(twins.graphed(x))
        torch.cuda.synchronize()
        assert_close(results, [*map(twins.plain, inputs)])
    assert twins.report.replays == 18


def test_another_thread_gets_its_own_random_numbers_while_calls_are_recorded(cuda):
    twins, is_over = Twins(Net(), cuda), threading.Event()
    inputs = [torch.ones(count, WIDTH, device=cuda) for count in range(1, 21)]

    def draw():
        with torch.cuda.stream(torch.cuda.Stream()):
            return [torch.rand(1, device=cuda) for _ in iter(is_over.is_set, True)]

    torch.manual_seed(0)
    with ThreadPoolExecutor() as threads, torch.no_grad():
        drawing = threads.submit(draw)
        try:
            for x in inputs:
                for _ in range(3):
                    twins.graphed(x)
        finally:
            is_over.set()
    torch.cuda.synchronize()
    drawn = drawing.result()
    torch.manual_seed(0)
    assert torch.equal(torch.cat(drawn), torch.cat([torch.rand(1, device=cuda) for _ in drawn]))
    assert len(twins.report.recorded[""]) == len(inputs)


def test_inside_the_callers_own_graph(cuda):
    twins, graph, x = Twins(Net(), cuda), torch.cuda.CUDAGraph(), rows(cuda)
    twins.infer()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y = twins.graphed(x)
        x.neg_()
        graph.replay()
        assert_close(y, twins.plain(x))


def test_a_compiler_that_frees_the_workspaces_of_cublas(cuda):
    twins = Twins(nn.Sequential(nn.Linear(WIDTH, 2**16), nn.Linear(2**16, 8)), cuda)
    twins.infer()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert twins.infer() == CALLS


def _reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize("end", [fusewise.unpatch, None])
def test_memory_is_shared_among_shapes_and_is_given_back(cuda, end):
    Twins(Net(), cuda).repeat(train)  # For the workspaces, which stay.
    before, model = _reserved(), Net().to(cuda)
    report, held = fusewise.patch(model, graphs=True).graphs, []
    for count in range(2**18, 2**18 - 8, -1):
        for _ in range(4):
            train(model, torch.zeros(count, WIDTH, device=cuda))
        held.append(_reserved() - before)
    assert len(report.recorded[""]) == 8
    assert held[-1] <= 1.2 * held[0]
    model = end and end(model)
    assert _reserved() - before <= 0.1 * held[0]


def test_memory_that_runs_out_while_recording(cuda):
    def greedy(self, forward, x):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**42, device=cuda)
        return forward(x)

    twins = Twins(around(greedy, dropout=0.3), cuda)
    twins.repeat(train)
    assert "too little memory" in twins.reasons()


def test_a_model_on_the_cpu():
    twins = Twins(nn.Sequential(Block(0)), "cpu")
    assert twins.infer() == 0
    assert twins.reasons() == "it has a tensor on cpu"

"""CUDA graphs, streams, and the absence of host synchronisation."""

import contextlib

import pytest
import torch
from harness import assert_same, flat, gradients, in_new_process, like, naming, outs_for, together

import fusewise
from support.op_table import CASES, ONE_PER_OP, as_tuple, each, float_tensors

pytestmark = pytest.mark.cuda

# The second is large enough for sums that take two passes.
SHAPES = pytest.mark.parametrize("shape", [(1, 2, 24), (4, 300, 264)], ids=["small", "large"])


class Step:
    """Forward, backward and a call with `out`, on tensors that exist beforehand."""

    def __init__(self, case, shape, seed=0):
        self.case = case
        self.inputs = case.make("cuda", torch.bfloat16, shape, seed=seed, grad=case.differentiable)
        with torch.no_grad():
            results = as_tuple(case.fused(*self.inputs))
        self.incoming = like(float_tensors(results), seed) if case.differentiable else ()
        self.outs = outs_for(results) if case.has_out else {}

    def __call__(self):
        results = as_tuple(self.case.fused(*self.inputs))
        found = gradients(results, self.inputs, self.incoming)
        if self.outs:
            with torch.no_grad():
                self.case.fused(*self.inputs, **self.outs)
        return tuple(x.detach() for x in (*results, *found, *self.outs.values()))

    def tensors(self):
        return [x for x in (*self.inputs, *self.incoming) if isinstance(x, torch.Tensor)]

    def load(self, other):
        with torch.no_grad():
            for mine, theirs in zip(self.tensors(), other.tensors(), strict=True):
                mine.copy_(theirs)


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@SHAPES
@each(CASES)
def test_no_op_waits_for_the_device(case, shape):
    step = Step(case, shape)
    expected = step()
    with no_synchronisation():
        found = step()
    assert_same(found, expected)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nor_does_a_host_scalar_or_a_second_derivative():
    x = torch.ones(8, device="cuda", requires_grad=True)
    with no_synchronisation():
        y = fusewise.mul(fusewise.square(x), torch.tensor(3.0))
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x)
    assert_same(second, torch.full_like(x, 6))


@SHAPES
def test_a_graph_replays_on_new_inputs_and_gradients(shape):
    steps = [Step(case, shape) for case in CASES]
    for step in steps:
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = [step() for step in steps]
    for seed in (1, 2):
        others = [Step(case, shape, seed) for case in CASES]
        for step, other in zip(steps, others, strict=True):
            step.load(other)
        graph.replay()
        for case, found, other in zip(CASES, captured, others, strict=True):
            with naming(case.id):
                assert_same(found, other())


@SHAPES
@each(CASES)
def test_work_goes_to_the_current_stream(case, shape):
    """The inputs arrive late on a side stream: a kernel on any other would read the old ones."""
    step, other = Step(case, shape), Step(case, shape, seed=1)
    expected = other()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10_000_000)
        step.load(other)
        found = step()
    torch.cuda.synchronize()
    assert_same(found, expected)


@pytest.mark.compiles
def test_inductor_with_cuda_graphs():
    torch.compiler.reset()
    run = together(ONE_PER_OP)
    compiled = torch.compile(run, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):  # It warms up, records, and only then replays.
        inputs = [case.make("cuda", torch.bfloat16, seed=seed) for case in ONE_PER_OP]
        assert_same(flat(compiled(inputs)), flat(run(inputs)))
    torch.compiler.reset()


@pytest.mark.cuda
@pytest.mark.parametrize("allowed", ["0", "1"])
def test_dependent_launch_can_be_turned_off(allowed, monkeypatch):
    """A captured graph shows it as an edge of another type."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90")
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("FUSEWISE_PDL", allowed)
    code = """
    import torch, fusewise
    from cuda.bindings import runtime
    x = torch.zeros(64, device="cuda")
    fusewise.exp(x)
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        y = fusewise.neg(fusewise.exp(x))
    graph.replay()
    edges = getattr(runtime, "cudaGraphGetEdges_v2", runtime.cudaGraphGetEdges)
    *_, data, count = edges(runtime.cudaGraph_t(graph.raw_cuda_graph()), 1)
    print(int(y.sum()), count, int(data[0].type))
    """
    assert in_new_process(code) == ["-64", "1", allowed]

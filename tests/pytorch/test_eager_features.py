"""Autograd's machinery, the global modes, special tensors, and threads."""

import contextlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import (
    F64,
    assert_close,
    assert_same,
    gradients,
    is_tensor,
    like,
    on_tensors,
    outcome,
    outs_for,
)
from torch._subclasses import FakeTensorMode
from torch.utils import checkpoint as checkpointing

import fusewise
from support.op_table import (
    CASES,
    DIFFERENTIABLE,
    ONE_PER_OP,
    WITH_OUT,
    as_tuple,
    each,
    float_tensors,
    is_float,
)


def trainable(case, device, dtype=F64, **keywords):
    return case.make(device, dtype, grad=case.differentiable, **keywords)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@each(CASES)
def test_autocast_changes_nothing(case, dtype, device):
    inputs = trainable(case, device, dtype)
    with torch.autocast(device, torch.bfloat16):
        under_autocast = outcome(case.fused, inputs)
    assert_same(under_autocast, outcome(case.fused, inputs))


def checkpointed(kind, function):
    if kind == "selective":
        policy = checkpointing.CheckpointPolicy

        def contexts():
            return checkpointing.create_selective_checkpoint_contexts(
                lambda _, op, *args, **keywords: (
                    policy.MUST_SAVE if op.namespace == "fusewise" else policy.PREFER_RECOMPUTE
                )
            )

        options = {"use_reentrant": False, "context_fn": contexts}
    else:
        options = {"use_reentrant": kind == "reentrant"}
    return lambda *inputs: checkpointing.checkpoint(function, *inputs, **options)


@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant", "selective"])
@each(DIFFERENTIABLE)
def test_checkpointing_after_a_linear_under_autocast(case, kind, device):
    def block(*inputs):
        inputs = list(inputs)
        first = next(i for i, x in enumerate(inputs) if is_float(x))
        identity = torch.eye(inputs[first].shape[-1], device=device)
        inputs[first] = torch.nn.functional.linear(inputs[first], identity)
        return case.fused(*inputs)

    def train(function):
        inputs = trainable(case, device, torch.float32)
        with torch.autocast(device, torch.bfloat16):
            results = float_tensors(as_tuple(function(*inputs)))
        torch.autograd.backward(results, like(results))
        return [*results, *[x.grad for x in inputs if is_float(x) and x.grad is not None]]

    assert_same(train(checkpointed(kind, block)), train(block))


@each(DIFFERENTIABLE)
def test_backward_reads_only_what_the_saved_tensor_hooks_return(case, device):
    leaves = trainable(case, device)
    inputs = on_tensors(torch.clone, leaves)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        results = as_tuple(case.fused(*inputs))
    for x in (*float_tensors(inputs), *results):
        x.data.zero_()
    assert_close(gradients(results, leaves), gradients(case.eager(*leaves), leaves))


@each(DIFFERENTIABLE)
def test_retain_graph(case, device):
    inputs = trainable(case, device)
    results = case.fused(*inputs)
    for _ in range(2):
        found = gradients(results, inputs, retain_graph=True)
        assert_close(found, gradients(case.eager(*inputs), inputs))


def test_an_input_given_twice_survives_two_backward_passes(device):
    e = torch.zeros(4, device=device, requires_grad=True).exp()
    loss = fusewise.swiglu(e, e).sum()
    for _ in range(2):
        (gradient,) = torch.autograd.grad(loss, e, retain_graph=True)
        assert_close(gradient, torch.full_like(e, 1.658729))
    assert_same(e, torch.ones_like(e))


def saves_tensors(case, inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case.fused(*inputs)
    return bool(saved)


@each(DIFFERENTIABLE)
def test_backward_frees_what_was_saved(case, device):
    leaves = trainable(case, device)
    inputs = on_tensors(torch.clone, leaves)
    memory = [weakref.ref(x.untyped_storage()) for x in float_tensors(inputs)]
    results = case.fused(*inputs)
    del inputs
    gradients(results, leaves)
    assert all(storage() is None for storage in memory)
    if saves_tensors(case, leaves):
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            gradients(results, leaves)


@each(DIFFERENTIABLE)
def test_overwriting_a_saved_tensor_is_an_error(case, device):
    leaves = trainable(case, device)
    inputs = on_tensors(torch.clone, leaves)
    results = as_tuple(case.fused(*inputs))
    with torch.no_grad():
        for x in (*float_tensors(inputs), *results):
            x.zero_()
    if saves_tensors(case, leaves):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients(results, leaves)
    else:
        assert_close(gradients(results, leaves), gradients(case.eager(*leaves), leaves))


@each(CASES)
def test_inference_mode(case, device):
    inputs = trainable(case, device)
    with torch.inference_mode():
        from_normal = as_tuple(case.fused(*inputs))
        frozen = on_tensors(torch.clone, inputs)
        from_frozen = case.fused(*frozen)
    assert all(r.is_inference() and not r.requires_grad for r in from_normal)
    for results in (from_normal, from_frozen, case.fused(*frozen)):
        assert_close(results, case.eager(*frozen))


@each(WITH_OUT)
def test_an_inference_tensor_is_written_only_in_inference_mode(case, device):
    inputs = case.make(device, F64)
    with torch.inference_mode():
        outs = outs_for(case.fused(*inputs))
        assert_close(case.fused(*inputs, **outs), case.eager(*inputs))
    with pytest.raises(RuntimeError, match="inference tensor"):
        case.fused(*inputs, **outs)


def described(tensors):
    return [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors]


@pytest.mark.parametrize("transposed", [False, True])
@each(CASES)
def test_meta_and_fake_tensors_predict_results_and_gradients(case, transposed, device):
    def laid_out(x):
        x = x.transpose(0, 1).contiguous().transpose(0, 1) if transposed and x.ndim > 1 else x
        return x.requires_grad_(case.differentiable and x.is_floating_point())

    def run(inputs):
        results = as_tuple(case.fused(*inputs))
        incoming = [torch.ones_like(r) for r in results if r.requires_grad]
        return (*results, *gradients(results, inputs, incoming))

    inputs = on_tensors(laid_out, case.make(device, torch.bfloat16))
    real = run(inputs)
    assert described(run(on_tensors(lambda x: x.to("meta"), inputs))) == described(real)
    with FakeTensorMode() as mode:
        fake = run(on_tensors(mode.from_tensor, inputs))
    assert described(fake) == described(real)
    assert [x.device for x in fake] == [x.device for x in real]


@contextlib.contextmanager
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    # The public function imports Inductor.
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


@each(CASES)
def test_deterministic_mode_changes_nothing(case, device):
    inputs = trainable(case, device, torch.float32, shape=(4, 70, 96))
    with deterministic():
        found = outcome(case.fused, inputs)
    assert_same(found, outcome(case.fused, inputs))


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
@each(DIFFERENTIABLE)
def test_anomaly_detection_is_quiet_on_finite_gradients(case, device):
    inputs = trainable(case, device)
    with torch.autograd.detect_anomaly():
        assert_close(outcome(case.fused, inputs), outcome(case.eager, inputs))


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
@each([case for case in DIFFERENTIABLE if case.name not in ("sign", "step")])
def test_anomaly_detection_names_the_op_and_its_call(case, device):
    inputs = trainable(case, device)
    with torch.autograd.detect_anomaly():
        result = as_tuple(case.fused(*inputs))[0]
        with (
            pytest.warns(UserWarning, match="(?s)Traceback of forward call.*case.fused"),
            pytest.raises(RuntimeError, match=f"fusewise::{case.name}_backward.* returned nan"),
        ):
            gradients(result, inputs, torch.full_like(result, torch.nan))


class Watched(torch.Tensor):
    calls = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "fusewise":
            cls.calls.append(function._opname)
        return super().__torch_function__(function, types, args, kwargs)


@each(CASES)
def test_a_subclass_sees_the_call_and_gets_the_results(case, device):
    inputs = trainable(case, device)
    for position in [i for i, x in enumerate(inputs) if is_tensor(x)]:
        Watched.calls = []
        given = [x.as_subclass(Watched) if i == position else x for i, x in enumerate(inputs)]
        results = as_tuple(case.fused(*given))
        assert Watched.calls == [case.name]
        assert all(type(r) is Watched for r in results)
        results = on_tensors(lambda r: r.as_subclass(torch.Tensor), results)
        assert_close((*results, *gradients(results, inputs)), outcome(case.eager, inputs))


def lazily_negated(x):
    """The same values, stored negated."""
    return torch._neg_view(-x) if x.is_floating_point() and x.element_size() > 1 else x


@each(CASES)
def test_lazily_negated_inputs_and_gradients(case, device):
    inputs = trainable(case, device)
    results = as_tuple(case.fused(*on_tensors(lazily_negated, inputs)))
    incoming = on_tensors(lazily_negated, like([r for r in results if r.requires_grad]))
    assert_close((*results, *gradients(results, inputs, incoming)), outcome(case.eager, inputs))


@each(WITH_OUT)
def test_lazily_negated_out(case, device):
    inputs = case.make(device, F64)
    outs = {name: lazily_negated(out) for name, out in outs_for(case.fused(*inputs)).items()}
    case.fused(*on_tensors(lazily_negated, inputs), **outs)
    assert_close(tuple(outs.values()), case.eager(*inputs))


def test_a_lazily_negated_tensor_in_place(device):
    values = torch.linspace(-3, 3, 8, device=device)
    x = lazily_negated(values)
    assert_same(fusewise.silu(x, out=x), fusewise.silu(values))


def test_threads_at_once_get_the_bits_of_one_thread(device):
    threads = 4
    start = threading.Barrier(threads)

    def run(seed):
        return [
            outcome(case.fused, trainable(case, device, torch.float32, seed=seed)) for case in CASES
        ]

    def run_together(seed):
        start.wait()
        return run(seed)

    with ThreadPoolExecutor(threads) as pool:
        found = list(pool.map(run_together, range(threads)))
    for seed in range(threads):
        for actual, expected in zip(found[seed], run(seed), strict=True):
            assert_same(actual, expected)


def test_threads_may_share_one_graph(device):
    x = torch.linspace(-3, 3, 1 << 14, device=device, requires_grad=True)
    y = fusewise.swiglu(x)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: gradients(y, [x], retain_graph=True), range(32)))
    for gradient in found:
        assert_same(gradient, gradients(y, [x], retain_graph=True))


def test_unfused_holds_for_its_own_thread_alone():
    def is_fused():
        return "fusewise" in fusewise.silu(torch.ones(2, requires_grad=True)).grad_fn.name()

    with ThreadPoolExecutor(1) as pool, fusewise.unfused():
        assert not is_fused()
        assert pool.submit(is_fused).result()
    assert is_fused()


@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant"])
def test_a_checkpoint_recomputes_unfused_inside_the_block(kind, device):
    """On CUDA that happens on the autograd engine's thread."""
    x = torch.linspace(-3, 3, 8, device=device, requires_grad=True)
    with fusewise.unfused():
        checkpointed(kind, fusewise.swiglu)(x).sum().backward()
    assert_same(x.grad, torch.autograd.grad(fusewise.reference.swiglu(x).sum(), x))


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
@pytest.mark.parametrize("layout", ["sparse", "nested", "jagged"])
@each(ONE_PER_OP)
def test_tensors_that_are_not_dense_are_refused(case, layout):
    convert = {
        "sparse": torch.Tensor.to_sparse,
        "nested": lambda x: torch.nested.as_nested_tensor(list(x)),
        "jagged": lambda x: torch.nested.as_nested_tensor(list(x), layout=torch.jagged),
    }[layout]
    first, *rest = case.make()
    first = convert(first)
    with pytest.raises(RuntimeError, match=rf"fusewise(\.|::){case.name}"):
        case.fused(first, *rest)


@each(CASES)
def test_functionalize(case, device):
    inputs = case.make(device, F64)
    assert_close(torch.func.functionalize(case.fused)(*inputs), case.eager(*inputs))
    if case.has_out:
        outs = outs_for(case.fused(*inputs))
        torch.func.functionalize(lambda outs: case.fused(*inputs, **outs))(outs)
        assert_close(tuple(outs.values()), case.eager(*inputs))

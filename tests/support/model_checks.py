"""What the tests of whole models observe: ops that run, tensors that are saved, and closeness."""

import contextlib
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# One op is within a few ulp. These allow for the sums of the matrix products around it, and are
# relative to a tensor's largest element.
TOLERANCES = {
    torch.int64: 0,
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.float16: 2**-8,
    torch.bfloat16: 2**-5,
}


def randn(*shape, seed=0, device="cpu", dtype=torch.float32, grad=False):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype).requires_grad_(grad)


def assert_close(found, expected, precision=None):
    """For tensors, None, and lists or dicts of them."""
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for a, b in zip(found, expected, strict=True):
            assert_close(a, b, precision)
    elif expected is None:
        assert found is None
    else:
        largest = expected.detach().abs().max().item() if expected.numel() else 0
        allowed = TOLERANCES[precision or expected.dtype] * largest
        torch.testing.assert_close(found, expected, rtol=0, atol=allowed)


def results_and_gradients(module, *inputs, call=None):
    """The result, and the gradients of the parameters and inputs that want one."""
    y = (call or module)(*inputs)
    leaves = [t for t in (*module.parameters(), *inputs) if t.requires_grad]
    grad = randn(*y.shape, seed=7, device=y.device, dtype=y.dtype)
    return [y, *torch.autograd.grad(y, leaves, grad, allow_unused=True)]


class FusedCalls(TorchDispatchMode):
    """Counts the fusewise ops that run, by name."""

    def __enter__(self):
        self.counts = Counter()
        super().__enter__()
        return self.counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusewise":
            self.counts[op._opname] += 1
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def saved_storages():
    """The elements in each storage that autograd keeps, by its address."""
    sizes = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes() // tensor.element_size()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes


def count_saved(call, *inputs, size):
    """How many tensors of `size` elements the call saves. A packed one counts twice."""
    with saved_storages() as sizes:
        result = call(*inputs)
    assert result.requires_grad
    return sum(elements // size for elements in sizes.values() if elements in (size, 2 * size))


def fused_calls(function, *args):
    with FusedCalls() as calls:
        function(*args)
    return calls

"""Makes a checkpoint recompute with the choices that its forward pass made.

The same ops must run both times, although a hook, such as a profiler's, may have come or gone.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch.compiler import is_dynamo_compiling

from ._compat.autograd import checkpoint_of, top_saved_tensors_hooks

Choice = TypeVar("Choice")

# By checkpoint, the choices that were made for each module.
_made: WeakKeyDictionary[Any, dict[int, list[Any]]] = WeakKeyDictionary()
# By recomputation, which has a hook of its own each time, those that are still to come.
_to_repeat: WeakKeyDictionary[Any, dict[int, Iterator[Any]]] = WeakKeyDictionary()


def as_in_forward(module: object, choice: Choice) -> Choice:
    """The choice, or in a recomputation the one that was made at this point in forward."""
    if is_dynamo_compiling() or (hooks := top_saved_tensors_hooks(False)) is None:
        return choice
    if (found := checkpoint_of(hooks[0])) is None:
        return choice
    checkpoint, recomputes = found
    made = _made.setdefault(checkpoint, defaultdict(list))
    if not recomputes:
        made[id(module)].append(choice)
        return choice
    remaining = _to_repeat.setdefault(hooks[0], {})
    return next(remaining.setdefault(id(module), iter(made[id(module)])), choice)

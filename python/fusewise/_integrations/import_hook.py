"""Defers an integration until its user imports the module that it extends."""

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _extend(watched: str, run: str) -> None:
    # A torch that has moved a private name must not make its own module fail to import.
    try:
        importlib.import_module(run)
    except (ImportError, AttributeError) as error:
        message = f"fusewise cannot support {watched} in this version of torch: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


class _Watcher:
    def __init__(self, watched: str, run: str) -> None:
        self.watched = watched
        self.run = run
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.watched or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_extend(module: ModuleType) -> None:
            execute(module)
            # A new list, since another thread may be going through this one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            _extend(self.watched, self.run)

        spec.loader.exec_module = execute_and_extend  # type: ignore[method-assign]
        return spec


def after_import(watched: str, *, run: str) -> None:
    """Import the module `run` as soon as `watched` has been imported, which may be now."""
    if watched in sys.modules:
        _extend(watched, run)
    else:
        sys.meta_path.insert(0, _Watcher(watched, run))

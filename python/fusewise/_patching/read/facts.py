"""Looks things up in a module without running any of its code, and keeps what that relied on."""

import inspect
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils.parametrize import is_parametrized

from ..._compat.modules import CALL_METHODS, COMPILED_CALL, GLOBAL_HOOKS, HOOKS, TABLES
from ..._compat.tracing import is_exporting
from .source import Unsupported
from .terms import UNKNOWN, Term, attribute, has_op, is_plain, present, term

# Under this name a patched module has its `install.Patched`, and any other that `patch` has left
# on purpose has the reason.
STATE = "_fusewise"
_MISSING: Any = object()
_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


class Obstacle(Unsupported):
    """Keeps known code from being fused, as a hook does. The report gives the message."""


class Facts:
    """Conditions that are true now, each of which can be checked without the function's inputs."""

    def __init__(self) -> None:
        self.of_module: dict[int, Term] = {}
        self.of_code: dict[int, Term] = {}
        """About classes and functions."""
        self._typed: set[int] = set()

    def update(self, other: "Facts") -> None:
        self.of_module |= other.of_module
        self.of_code |= other.of_code

    def assume(self, fact: Term) -> None:
        self.of_module.setdefault(fact.key, fact)

    def decide(self, condition: Any) -> bool:
        """The truth of an option or a constant."""
        value = present(condition)
        if not (is_plain(value) or type(value) in (list, dict, set) or _is_bare_module(value)):
            raise Unsupported("it asks an object for its truth")
        if isinstance(condition, Term):
            self.assume(condition if value else term("not", condition))
        return bool(value)

    def constant(self, option: Any) -> Any:
        """The value of an option that is a number or the like."""
        value = present(option)
        if not is_plain(value):
            raise Unsupported("an option is no constant")
        if isinstance(option, Term):
            self.assume_type(option)
            self.assume(term("==", option, value))
        return value

    def assume_type(self, option: Term) -> None:
        if isinstance(option.value, nn.Module) and is_parametrized(option.value):
            # Its class is its own and refers to it, so a plan would keep it alive.
            self.assume(term("in", "parametrizations", attribute(option, "_modules")))
            raise Unsupported("it has a parametrization")
        if option.key not in self._typed:
            self._typed.add(option.key)
            self.assume(term("is", term(type, option), type(option.value)))

    def assume_same(self, option: Any) -> None:
        """That a name will stand for the same function."""
        if isinstance(option, Term):
            fact = term("is", option, option.value)
            (self.of_module if _is_in_module(option) else self.of_code)[fact.key] = fact

    def of_class(self, cls: type, name: str) -> Any:
        self.assume_same(option := attribute(cls, name, getattr(cls, name)))
        return option.value

    def assume_code(self, function: FunctionType) -> None:
        """`%autoreload` changes a function in place."""
        self.assume_same(attribute(function, "__code__", function.__code__))

    # Lookups.

    def attribute(self, owner: Any, name: str) -> Any:
        """An option, a constant, or the `property` that would have to run."""
        if (found := self.optional_attribute(owner, name)) is UNKNOWN:
            raise Unsupported(f"it reads {name}, which is not there")
        return found

    def optional_attribute(self, owner: Any, name: str) -> Any:
        holder = present(owner)
        if isinstance(holder, ModuleType):
            return _of_python_module(holder, name)
        if isinstance(holder, type) or not isinstance(owner, Term):
            raise Unsupported("it reads an attribute of a class or a constant")
        self.assume_type(owner)
        own = getattr(holder, "__dict__", {})
        inherited = inspect.getattr_static(type(holder), name, _MISSING)
        if type(inherited) is property:
            return inherited
        if isinstance(inherited, FunctionType | staticmethod):
            return self._method(owner, name, inherited)
        if hasattr(type(inherited), "__get__"):
            raise Unsupported(f"it reads {name}, which is computed")
        if name in own or inherited is not _MISSING:
            return self._option(attribute(owner, name, own.get(name, inherited)))
        for table in TABLES if isinstance(holder, nn.Module) else ():
            if name in own[table]:
                return self._entry(owner, table, name)
        if getattr(type(holder), "__getattr__", None) not in (None, nn.Module.__getattr__):
            raise Unsupported(f"it reads {name}, which is computed")
        self.assume(term("not", term(hasattr, owner, name)))
        return UNKNOWN

    def _entry(self, owner: Term, table: str, name: str) -> Any:
        # Past the methods of a subclass, with which DeepSpeed would gather the parameter.
        value = dict.__getitem__(vars(owner.value)[table], name)
        is_data = isinstance(value, torch.Tensor)
        text = f"{{0}}.{table}[{{1}}]"
        entry = Term("attr", (owner, name), text, (owner, name), is_data, value)
        self.assume_type(entry)
        return None if value is None else entry

    def _option(self, option: Term) -> Any:
        if option.value is None:
            self.assume(term("is", option, None))
            return None
        if option.is_data:
            self.assume_type(option)
        return option

    def _method(self, owner: Term, name: str, function: Any) -> Term:
        """A method that `patch` has put on the instance counts as the class's own."""
        own = vars(owner.value)
        is_ours = name in own and getattr(own[name], "__self__", _MISSING) is own.get(STATE)
        if name in own and not is_ours:
            return attribute(owner, name, own[name])
        if is_ours:
            method, state = (term("getitem", _attributes(owner), n) for n in (name, STATE))
            self.assume(term("is", attribute(method, "__self__"), state))
        else:
            self.assume(term("not in", name, _attributes(owner)))
        current = self.of_class(type(owner.value), name)
        value = MethodType(current, owner.value) if function is current else current
        return Term("method", (owner, name), f"{{0}}.{name}", (owner,), value=value)

    def item(self, container: Term, index: Any) -> Any:
        holder, index = container.value, self.constant(index)
        if isinstance(holder, _CONTAINERS):
            names = self.names_in(container)
            return self._entry(container, "_modules", index if index in names else names[index])
        if not isinstance(holder, tuple | list | dict):
            raise Unsupported("it indexes an object")
        return self._option(term("getitem", container, index).now(holder[index]))

    def names_in(self, container: Term) -> list[str]:
        """Those of the modules in an `nn.Sequential` or the like."""
        cls = type(container.value)
        stock = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
        if not stock or (cls.__iter__, cls.__getitem__) != (stock.__iter__, stock.__getitem__):
            raise Unsupported("it loops over what is no list of modules")
        self.assume_type(container)
        names = tuple(vars(container.value)["_modules"])
        self.assume(term("==", term(tuple, attribute(container, "_modules")), names))
        return list(names)

    # Calls of modules.

    def assume_unwatched(self, module: Term) -> None:
        """That a call of the module runs nothing but its class's methods."""
        self.assume_type(module)
        own, name = (
            vars(module.value),
            ".".join(path_of(module) or ()) or type(module.value).__name__,
        )
        of_all = [attribute(every_module, n, getattr(every_module, n)) for n in GLOBAL_HOOKS]
        of_own = [term("getitem", _attributes(module), n).now(own[n]) for n in HOOKS]
        compiled = term("get", _attributes(module), COMPILED_CALL).now(own.get(COMPILED_CALL))
        for hooks in (of_all, [*of_own, compiled]):
            any_of = " or ".join(f"{{{index}}}" for index in range(len(hooks)))
            has_any = any(table.value for table in hooks)
            if self.decide(Term("hooks", (*hooks,), any_of, (*hooks,), value=has_any)):
                raise Obstacle(f"its {name} has hooks, so it is called as it is")
        state = own.get(STATE)
        is_left = term(isinstance, term(getattr, module, STATE, None), str)
        if isinstance(state, str):
            self.assume(is_left)
            raise Obstacle(f"its {name} runs its own code")
        if state is None:
            self.assume(term("not in", STATE, _attributes(module)))
        if "forward" in own and not has_op(self.attribute(module, "forward"), "method"):
            replaced = term(getattr, attribute(module, "forward"), "__self__", module)
            self.assume(term("is not", replaced, term(getattr, module, STATE, None)))
            self.assume(term("in", "forward", _attributes(module)))
            raise Obstacle(f"its {name} has a forward of its own, so it is called as it is")

    def calls_forward(self, cls: type) -> bool:
        """Whether `__call__` is torch's. Export wraps that, only to note the names of modules."""
        for name, stock in CALL_METHODS.items():
            is_same = term("is", attribute(cls, name), stock)
            holds = getattr(cls, name) is stock
            if name == "__call__":
                inherited = term("is", attribute(cls, name), attribute(nn.Module, name))
                parts = is_same, term(is_exporting), inherited
                is_same = Term("is", parts, "{0} or ({1} and {2})", parts)
                holds = holds or (is_exporting() and cls.__call__ is nn.Module.__call__)
            fact = is_same if holds else term("not", is_same)
            self.of_code[fact.key] = fact
            if not holds:
                return False
        return True


def path_of(module: Any) -> tuple[str, ...] | None:
    """The names that lead to a submodule. None if it is held in another way, as in a list."""
    if not has_op(module, "attr") or not module.text.startswith("{0}._modules["):
        return () if has_op(module, "input") else None
    outer = path_of(module.args[0])
    return None if outer is None else (*outer, module.args[1])


def holds_state(function: Any) -> bool:
    """Whether the module keeps a closure or a bound method there, which a plan would keep alive."""
    value = present(function)
    is_bound = inspect.isbuiltin(value) and not isinstance(value.__self__, ModuleType | None)
    return _is_in_module(function) and (
        is_bound or (type(value) is FunctionType and bool(value.__closure__))
    )


def _attributes(owner: Term) -> Term:
    """A guard reads these several times as fast as it gets a module's attributes."""
    return attribute(owner, "__dict__", getattr(owner.value, "__dict__", {}))


def _is_in_module(option: Any) -> bool:
    while has_op(option, "attr", "getitem", "method"):
        option = option.args[0]
    return has_op(option, "input")


def _is_bare_module(value: Any) -> bool:
    return isinstance(value, nn.Module) and not hasattr(type(value), "__bool__")


def _of_python_module(module: ModuleType, name: str) -> Any:
    if (value := vars(module).get(name, _MISSING)) is _MISSING:
        raise Unsupported(f"it reads {name}")
    is_fixed = module.__name__.partition(".")[0] in ("torch", "math") and is_plain(value)
    return value if is_fixed or isinstance(value, ModuleType) else attribute(module, name, value)

"""Makes a plan: a function's code for one module as it is now, and the guard for that.

Each stretch of known code becomes straight fused code, and all other statements stay as they are.
Those may do anything, so once one has run, each stretch checks its part of the guard again:

    if (is_sure or holds(self)) and <conditions on its inputs>:
        <fused code>
    else:
        <the statements as they were>
"""

import ast
import copy
import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

from torch import nn

from .._compat.tracing import WithoutDefaultDevice, only_sets_default_device
from .._recomputation import as_in_forward
from . import blocks, fusions, libraries
from .emit import Emitter, Namespace
from .fp8_layers import Fp8
from .guard import Guard, guard_of
from .match import RETURNED, Graph, Surroundings
from .read.facts import Facts, holds_state, path_of
from .read.flatten import Flattener
from .read.flow import (
    Later,
    Overwrites,
    children_in_place,
    is_quiet,
    names_read,
    names_set,
    root_of,
    set_again,
    stores_in,
)
from .read.reader import Frame, Reader, Variables
from .read.source import Unsupported, definition_of, rebuilt, statements_at, with_body
from .read.steps import memory_of
from .read.stretch import Stretch, Way, evaluated, find_stretch, has_known_end
from .read.terms import UNKNOWN, Term, has_op, may_be_tensor, present, subterms, term

Path = tuple[str, ...]


class Settings(NamedTuple):
    keep_logits: bool = True
    inputs_may_change: bool = False
    """Whether a caller changes the module's inputs in place before backward."""
    fp8: Fp8 = False


class FusedOp(NamedTuple):
    """One fused op, for the report."""

    label: str
    module: Path
    """The innermost module that has all its steps."""
    parts: frozenset[Path]
    fp8_layers: dict[Path, int]


@dataclass(eq=False)
class Plan:
    """It holds nothing of the module for which it was made, so that all alike can share it."""

    holds: Guard = bool
    """Whether it is right for a module."""
    fits: Guard = bool
    """Whether it is also the one that would be made for that module, and so the best."""
    function: Any = None
    """None if nothing is fused."""
    code: str = ""
    ops: list[FusedOp] = field(default_factory=list)
    notes: list[tuple[Path, str]] = field(default_factory=list)
    inlined: set[Path] = field(default_factory=set)
    joined: list[Path] = field(default_factory=list)
    """The lists of blocks that run in their second version."""
    delegates: list[Any] = field(default_factory=list)
    """The `Plans` of the functions that it hands the module to."""
    has_obstacle: bool = False
    is_one_stretch: bool = False
    step_count: int = 0
    """Of the steps and fused ops in its stretches."""
    unreadable: str | None = None
    refused_keywords: tuple[str, ...] = ()

    @staticmethod
    def failed(error: Unsupported | RecursionError) -> "Plan":
        is_deep = isinstance(error, RecursionError)
        return Plan(unreadable="its code is nested too deeply" if is_deep else str(error))


class Callees(Protocol):
    """The plans of other functions, which the new code is to call."""

    def delegate(self, function: Any, position: int, module: nn.Module) -> Any: ...

    @staticmethod
    def caller_of(block: nn.Module) -> Any: ...


class Rewrite:
    def __init__(
        self,
        function: FunctionType,
        position: int,
        module: nn.Module,
        settings: Settings,
        callees: Callees,
    ) -> None:
        """`position` is that of the parameter that gets the module."""
        self._function, self._module, self._settings = function, module, settings
        self._callees, self._plan = callees, Plan()
        self._facts, self._reasons = Facts(), Facts()
        code = function.__code__
        self._parameter = code.co_varnames[position] if position < code.co_argcount else "_"
        self._self = Term("input", (self._parameter,), self._parameter, (), value=module)
        self._has_default_device = only_sets_default_device()
        self._locals = {*code.co_varnames, *code.co_cellvars}
        self._numbers: set[str] = set()
        self._returns_addends = self._is_joined = False

    def plan(self, as_block: bool = False) -> Plan:
        plan = self._plan
        self._facts.assume_code(self._function)
        try:
            self._facts.assume_type(self._self)
            if as_block:
                plan.refused_keywords = libraries.see_through_call(
                    self._facts, self._self, self._function
                )
            self._rewrite(as_block)
        except (Unsupported, RecursionError) as error:
            plan = Plan.failed(error)
        plan.holds = guard_of(self._facts, self._parameter, self._has_default_device)
        self._facts.update(self._reasons)
        plan.fits = guard_of(self._facts, self._parameter, self._has_default_device)
        return plan

    def _rewrite(self, as_block: bool) -> None:
        plan, original = self._plan, definition_of(self._function)
        self._check(original)
        code = self._function.__code__
        self._names = names = Namespace(
            {*names_read(original), *names_set(original), *code.co_varnames}
        )
        body = original.body[bool(ast.get_docstring(original)) :]
        sees_all = names_read(original) & {"locals", "vars", "eval", "exec"}
        captured = frozenset((*code.co_cellvars, *(code.co_varnames if sees_all else ())))
        own = names_set(original) & self._locals  # Not those of inner scopes.

        body = blocks.with_joined_loops(body, names, captured, self._caller_for)
        flattener = Flattener(names.fresh, self._parameter, self._locals, self._may_catch)
        definition: Any = with_body(original, flattener.flattened(body))
        self._temporaries = names_set(definition).difference(*map(names_set, body))
        if as_block and not (
            definition := blocks.taking_addends(definition, names.fresh("_addend"))
        ):
            return
        self._is_joined = as_block
        self._overwrites = Overwrites(definition.body, children_in_place(self._module))
        self._stores = stores_in(definition)
        self._locals |= {*(s.id for s in self._stores), *(a.arg for a in definition.args.args)}
        self._branches = _results_of_submodules(definition, self._parameter)
        later = Later.at_return(captured)
        self._keywords, self._is_sure = (
            getattr(original.args.kwarg, "arg", None),
            names.fresh("_sure"),
        )
        body = self._block(self._straightened(definition.body), later, is_start=True)
        # A variable that is read but no longer set must not become a global one.
        unset = sorted(own.difference(*map(names_set, body)))
        start = [f"{name}: object" for name in unset if any(name in names_read(s) for s in body)]
        start.append(f"{self._is_sure} = True")
        definition.body = [*statements_at(definition.lineno, "; ".join(start)), *body]
        if self._returns_addends if as_block else (plan.ops or plan.joined or plan.delegates):
            plan.function = rebuilt(self._function, definition, names.values)
            plan.code = ast.unparse(definition)

    def _check(self, definition: ast.FunctionDef) -> None:
        if self._parameter == "_" or self._parameter in names_set(definition):
            raise Unsupported("its code has no parameter for the module")
        kinds = (ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)
        if any(isinstance(node, kinds) for node in ast.walk(definition)):
            raise Unsupported("its code is a generator, or sets outer variables")

    def _new_reader(self, choices: Sequence[bool] = ()) -> tuple[Reader, Variables]:
        variables: Variables = {self._parameter: self._self}
        reader = Reader(Frame(self._function, variables), libraries.READERS, choices)
        reader.steps.declare(self._locals, self._numbers)
        return reader, variables

    def _look_up(self, read: Callable[[Reader], Any]) -> Any:
        """What only the module's options decide, or None."""
        reader, _ = self._new_reader()
        value = evaluated(reader, lambda: read(reader))
        if value is not None:
            self._facts.update(reader.facts)
        return value

    # Statements.

    def _straightened(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Takes the way that the options choose out of its `if`, so that stretches can cross over.

        if self.cross:              if self.cross: pass
            <cross>           →     else: <rest>
        <rest>                      <cross>; <rest>

        The test stays, since unknown code may have changed the options.
        """
        if not (body and isinstance(body[-1], ast.Return)):
            return body
        done, pending = list[ast.stmt](), list(body)
        while pending:
            done.append(statement := pending.pop(0))
            if not isinstance(statement, ast.If):
                continue
            taken = self._look_up(functools.partial(Reader.decide, test=statement.test))
            chosen = statement.body if taken else statement.orelse
            if taken is None or not chosen or isinstance(chosen[-1], ast.Return):
                continue
            if has_known_end(self._new_reader, chosen):
                stay = statements_at(statement.lineno, "pass")
                leave = [*(statement.orelse if taken else statement.body), *pending]
                ways = (stay, leave) if taken else (leave, stay)
                done[-1] = ast.copy_location(ast.If(statement.test, *ways), statement)
                pending[:0] = chosen
        return done

    def _block(
        self, statements: list[ast.stmt], later: Later, is_start: bool = False
    ) -> list[ast.stmt]:
        after = [later]
        for statement in reversed(statements[1:]):
            after.append(after[-1].before(statement))
        after.reverse()
        code, start = list[ast.stmt](), 0
        while start < len(statements):
            stretch = find_stretch(self._new_reader, statements[start:])
            self._facts.update(stretch.facts)
            self._reasons.update(stretch.reasons)
            self._plan.notes += stretch.obstacles
            self._plan.has_obstacle |= bool(stretch.obstacles)
            end = start + stretch.length
            fused = self._stretch(
                stretch, statements[start:end], after[end - 1], is_start and not start
            )
            for statement, rest in zip(statements[start:end], after[start:end], strict=True):
                code += [] if fused else self._unknown(statement, rest, stretch.is_known)
            code += fused or []
            self._plan.is_one_stretch = (
                is_start and bool(fused) and stretch.length == len(statements)
            )
            start = end
        # The first doubt stands for the rest of the block.
        doubts = [
            each for each in code if type(each) is ast.Assign and self._is_sure in names_set(each)
        ]
        return [each for each in code if each not in doubts[1:]]

    def _doubt(self, statement: ast.stmt) -> list[ast.stmt]:
        """Goes before all code that the guard does not show to leave the module alone."""
        return statements_at(statement.lineno, f"{self._is_sure} = False")

    def _unknown(self, original: ast.stmt, later: Later, is_known: bool = False) -> list[ast.stmt]:
        statement: Any = copy.copy(original)
        inside = later.inside(statement)
        match statement:
            case ast.If(test):
                taken = self._look_up(lambda reader: reader.decide(test))
                is_known |= taken is not None or is_quiet(test, self._parameter, self._keywords)
                for block in (
                    ("body", "orelse") if taken is None else ("body" if taken else "orelse",)
                ):
                    setattr(statement, block, self._block(getattr(statement, block), inside))
            case ast.With() | ast.Try() if self._may_catch(statement):
                pass
            case ast.For() | ast.While() | ast.With():
                statement.body = self._block(statement.body, inside)
            case ast.Try(body, _, _, final):
                # A stretch sets its variables only at its end.
                seen = later.live.union(*map(names_read, final))
                if seen.isdisjoint(frozenset().union(*map(names_set, body))):
                    statement.body = self._block(body, inside)
            case ast.Assign(_, call) | ast.Return(call) | ast.Expr(call) if type(call) is ast.Call:
                statement.value = self._delegated(call)
        is_known |= type(original) is ast.Assign and is_quiet(
            original, self._parameter, self._keywords
        )
        return [statement] if is_known else [*self._doubt(statement), statement]

    def _may_catch(self, statement: ast.stmt) -> bool:
        """Whether the code may go on after an error in its body, and so see how far that came."""
        match statement:
            case ast.Try(handlers=handlers):
                return bool(handlers)
            case ast.With(items):
                return not all(self._lets_errors_out(item.context_expr) for item in items)
        return False

    def _lets_errors_out(self, manager: ast.expr) -> bool:
        # Unknown code may replace one that the module holds.
        if not isinstance(manager, ast.Call) or root_of(manager.func) == self._parameter:
            return False
        maker = self._look_up(lambda reader: reader.evaluate(manager.func))
        if lets_out := libraries.catches_nothing(present(maker)):
            self._facts.assume_same(maker)
        return lets_out

    def _stretch(
        self, stretch: Stretch, statements: list[ast.stmt], later: Later, is_start: bool
    ) -> list[ast.stmt] | None:
        """None if the statements are as good as they are."""
        for way in stretch.ways[:1]:
            values = {name: way.variables.get(name) for name in self._temporaries}
            self._numbers |= {
                n for n, v in values.items() if v is not None and not may_be_tensor(v)
            }
        emitters = [self._fused(way, statements[0].lineno, later) for way in stretch.ways]
        facts = Facts()
        for way in stretch.ways:
            facts.update(way.reader.facts)
        self._facts.update(facts)
        calls_modules = any(way.reader.modules_called for way in stretch.ways)
        splits_sum = self._returns_addends and any(way.returned for way in stretch.ways)
        if not (calls_modules or splits_sum or any(emitter.fused for emitter in emitters)):
            return None
        self._report(*max(zip(emitters, stretch.ways, strict=True), key=lambda pair: pair[0].gain))

        line, names, code = statements[0].lineno, self._names, list[ast.stmt]()
        holds = []
        if not is_start:
            guard = names.constant(guard_of(facts, self._parameter, self._has_default_device))
            holds = [names.fresh("_known")]
            check = (
                f"{names.constant(as_in_forward)}({self._parameter}, {guard}({self._parameter}))"
            )
            code += statements_at(line, f"{holds[0]} = {self._is_sure} or {check}")
        if stretch.unknown is None:
            otherwise = [*self._doubt(statements[0]), *statements]
        else:
            otherwise = self._split(statements, stretch.unknown, later)
        replaced = set_again(statements, self._stores)
        for way, emitter in reversed(list(zip(stretch.ways, emitters, strict=True))):
            unread = way.variables.keys() - way.reader.steps.inputs.keys()
            spent = {name: at for name, at in replaced.items() if name in unread}
            body = emitter.statements(way.reader.steps.line, spent)
            if self._has_default_device:
                block: Any = statements_at(
                    line, f"with {names.constant(WithoutDefaultDevice)}(): pass"
                )[0]
                block.body, body = body, [block]
            conditions = {c.key: c for c in way.reader.steps.conditions}.values()
            if tests := [*holds, *map(names.expression, conditions)]:
                branch: Any = statements_at(line, f"if {' and '.join(tests)}: pass")[0]
                branch.body, branch.orelse, body = body, otherwise, [branch]
            otherwise = body
        return code + otherwise

    def _split(self, statements: list[ast.stmt], unknown: int, later: Later) -> list[ast.stmt]:
        """For the ways that meet unknown code there. The report is about the others."""
        plan, self._plan = self._plan, Plan()
        before, (statement, *after) = statements[:unknown], statements[unknown:]
        middle = functools.reduce(Later.before, reversed(after), later)
        code = self._block(before, middle.before(statement))
        code += [*self._unknown(statement, middle), *self._block(after, later)]
        self._plan = plan
        return code

    def _fused(self, way: Way, line: int, later: Later) -> Emitter:
        steps, rebound = way.reader.steps, way.variables.keys() - {self._parameter}
        values = {name: steps.current(way.variables[name]) for name in sorted(rebound)}
        if way.returned:
            later = Later.at_return(frozenset(self._function.__code__.co_cellvars))
            outputs = {name: value for name, value in values.items() if name in later.live}
            outputs[RETURNED] = steps.current(way.returned[0])
        else:
            # What unknown code has seen must live as long as it did.
            seen = {
                name: base
                for name, v in values.items()
                if has_op(base := memory_of(v, views=True), "input")
            }
            outputs = seen | {name: value for name, value in values.items() if name in later.live}
        # A variable that is read to no purpose must still raise if it is not set.
        used = set(subterms([*outputs.values(), *steps.all, *steps.conditions]))
        steps.conditions += [term("tuple", x) for x in steps.inputs.values() if x not in used]
        graph = Graph(way.reader, outputs, self._surroundings(line, later))
        fusions.fuse(graph, libraries.FUSIONS)
        self._plan.notes += graph.notes
        self._returns_addends |= self._is_joined and blocks.return_addends(graph, steps)
        return Emitter(graph, self._names, rebound)

    def _surroundings(self, line: int, later: Later) -> Surroundings:
        code, settings = self._function.__code__, self._settings
        passed = code.co_varnames[: code.co_argcount] if settings.inputs_may_change else ()
        changing = self._overwrites.after(line), self._overwrites.after(line, passed)
        return Surroundings(later, *changing, self._branches, settings.keep_logits, settings.fp8)

    def _report(self, emitter: Emitter, way: Way) -> None:
        self._plan.inlined.update(way.reader.modules_called)
        self._plan.step_count += emitter.step_count
        for fusion in (step.fusion for step in emitter.fused):
            assert fusion is not None and fusion.label is not None
            owner = tuple(os.path.commonprefix(list(fusion.modules)))  # noqa: RUF071
            self._plan.ops.append(FusedOp(fusion.label, owner, fusion.modules, fusion.fp8_layers))

    # Calls of functions that have plans of their own.

    def _delegated(self, call: ast.Call) -> ast.Call:
        """For code that is handed the module: its own methods, helpers and attention processors."""
        places = [i for i, x in enumerate(call.args) if getattr(x, "id", None) == self._parameter]
        if not places and root_of(call.func) not in (self._parameter, "inspect"):
            return call
        callee = self._look_up(lambda reader: reader.evaluate(call.func))
        function, position = present(callee), places[0] if places else None
        if function is inspect.signature and not call.keywords:
            self._facts.assume_same(callee)
            return self._call_of(libraries.signature, call.args, call)
        if isinstance(function, MethodType) and function.__self__ is self._module:
            function, position = function.__func__, 0
        elif (
            position is None
            or function is UNKNOWN
            or isinstance(function, nn.Module | type)
            or holds_state(callee)
        ):
            return call
        elif isinstance(function, FunctionType):
            self._facts.assume_same(callee)
        elif isinstance(callee, Term):
            self._facts.assume_type(callee)
            function, position = type(function).__call__, position + 1
        if not isinstance(function, FunctionType):
            return call
        if (plans := self._callees.delegate(function, position, self._module)) is None:
            return call
        self._plan.delegates.append(plans)
        return self._call_of(plans.redirect, [call.func, *call.args], call)

    def _call_of(self, function: Any, args: list[ast.expr], like: ast.Call) -> ast.Call:
        name = ast.Name(self._names.constant(function), ast.Load())
        return ast.copy_location(ast.Call(name, args, like.keywords), like)

    def _caller_for(self, container: ast.expr) -> Any:
        found = self._look_up(lambda reader: reader.evaluate(container))
        last = self._look_up(lambda reader: reader.facts.item(found, -1))
        if (path := path_of(found)) is None or not isinstance(present(last), nn.Module):
            return None
        if (caller := self._callees.caller_of(last.value)) is None:
            self._facts.assume(term("not", term(type(self._callees).caller_of, last)))
        else:
            self._plan.joined.append(path)
        return caller


def _results_of_submodules(definition: ast.FunctionDef, module: str) -> frozenset[str]:
    """The variables that are set to such a result, or to a part of one."""
    names: frozenset[str] = frozenset()
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign):
            source = root_of(getattr(node.value, "func", node.value))
            if source in names or (source == module and isinstance(node.value, ast.Call)):
                names = names.union(*map(names_set, node.targets))
    return names

"""Jinja with limits on time and memory, since a chat template is a program from a stranger.

Jinja's own sandbox keeps a template from the machine, but lets it loop and allocate. Here every
value that a template makes is measured, and one that could be far larger than its arguments is
measured before it is made.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

_SECONDS = 0.5
_SIZE = 1 << 22
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
_REPEATING = {"replace", "join", "indent", "expandtabs", "wordwrap", "translate", "tojson"}
_FORMATTING = {"format", "format_map", "%"}


class LimitError(Exception):
    pass


def _size(value: Any, most: float = float("inf")) -> int:
    """About the length of its text. The count ends once it is past `most`."""
    size, waiting = 0, [value]
    while waiting and size <= most:
        value = waiting.pop()
        if isinstance(value, (str, bytes, range)):
            size += len(value) + 1
        elif isinstance(value, (list, tuple, Mapping)):
            size += 16 * len(value)
            if size <= most:
                waiting += value.items() if isinstance(value, Mapping) else value
        else:
            size += value.bit_length() ** 2 if isinstance(value, int) else 1
    return size


class _Budget:
    """It grows with what the template is given. Many compare each message with every other."""

    def __init__(self, given: int, messages: int) -> None:
        self.most = _SIZE + 16 * given
        self._seconds = _SECONDS + given / 1e6 + (messages / 100) ** 2
        self._deadline = time.thread_time() + self._seconds
        self.written = 0

    def allow(self, size: float) -> None:
        if size > self.most:
            raise LimitError(f"it makes more than {self.most:,} characters")
        if time.thread_time() > self._deadline:
            raise LimitError(f"it runs for more than {self._seconds:.1f} s")

    def allow_call(self, name: str, subject: Any, arguments: list[Any]) -> None:
        if name not in (*_PADDING, *_REPEATING, *_FORMATTING):
            return
        numbers = [abs(x) for x in arguments if isinstance(x, int)]
        sizes = [_size(x, self.most) for x in arguments if not isinstance(x, int)]
        most = max(numbers + sizes, default=1)
        if name in _FORMATTING:
            form = str(subject)
            widths = [int(x[:12]) for x in re.findall(r"[%:][^\d\s]{0,4}(\d+)", form)]
            widths += numbers if re.search(r"%[-#0 +.]*\*|:[^{}]*\{", form) else []
            self.allow(len(re.findall("[%{]", form)) * max([*widths, *sizes, 1]))
        elif name == "replace" and len(arguments) > 1 and isinstance(subject, str):
            self.allow(subject.count(str(arguments[0])) * _size(arguments[1], self.most))
        elif name == "join":
            items, glue = (
                (arguments[0], subject)
                if isinstance(subject, str) and arguments
                else (subject, arguments)
            )
            self.allow(len(items) * _size(glue, self.most))
        elif name in ("indent", "tojson"):
            lines = subject.count("\n") + 1 if isinstance(subject, str) else _size(subject) // 16
            self.allow(lines * most)
        else:
            self.allow(most * (_size(subject, self.most) if name in _REPEATING else 1))


_budget: ContextVar[_Budget] = ContextVar("budget")


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


# Taking the context keeps Jinja from running these while it compiles.
@pass_context
def _measured(_context: Any, value: Any, is_output: bool = False) -> Any:
    budget = _budget.get()
    size = _size(value, budget.most)
    budget.written += size * is_output
    budget.allow(max(size, budget.written))
    return value


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter, which may take the environment or a context before its subject."""
    first = int(hasattr(function, "jinja_pass_arg"))

    def guarded(*arguments: Any, **options: Any) -> Any:
        given = [_listed(each) for each in arguments]
        _budget.get().allow_call(name, given[first], [*given[first + 1 :], *options.values()])
        return function(*given, **options)

    vars(guarded).update(vars(function))
    return guarded


class _Measuring(NodeTransformer):
    _MAKERS = (nodes.BinExpr, nodes.Concat, nodes.Call, nodes.List, nodes.Dict, nodes.Filter)

    @staticmethod
    def _wrap(node: nodes.Expr, is_output: bool = False) -> nodes.Filter:
        flag = nodes.Const(is_output)
        return nodes.Filter(node, "_measured", [flag], [], None, None, lineno=node.lineno)

    def visit(self, node: nodes.Node, *_args: Any, **_kwargs: Any) -> Any:
        call = node.call if isinstance(node, nodes.CallBlock) else None
        self.generic_visit(node)
        if call is not None:
            node.call = call  # type: ignore[attr-defined]
        elif isinstance(node, nodes.Output):
            node.nodes = [self._wrap(each, True) for each in node.nodes]
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(self._wrap(nodes.Const(0))))
        loads = isinstance(node, nodes.Tuple) and node.ctx == "load"
        return self._wrap(node) if loads or isinstance(node, self._MAKERS) else node  # type: ignore[arg-type]


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        del self.globals["lipsum"]
        self.filters |= {**filters, "_measured": _measured}
        for name in {*_PADDING, *_REPEATING, *_FORMATTING} & set(self.filters):
            self.filters[name] = _guarded(name, self.filters[name])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "%" and isinstance(left, str):
            budget.allow_call("%", left, list(right) if isinstance(right, tuple) else [right])
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            budget.allow((left.bit_length() * right) ** 2)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, what = (left, right) if isinstance(left, int) else (right, left)
            budget.allow(0 if isinstance(what, float) else times * _size(what, budget.most))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format.
        if isinstance(subject := getattr(method, "__self__", None), (str, bytes, int)):
            arguments = tuple(map(_listed, arguments))
            given = [x for name, x in options.items() if not name.endswith("_vars")]
            _budget.get().allow_call(method.__name__, subject, [*arguments, *given])
        return super().call(context, function, *arguments, **options)

    def compile_limited(self, source: str) -> Callable[..., str]:
        """A function from the template's variables to its text."""
        tree = _Measuring().visit(self.parse(source))
        template = self.from_string(tree.set_environment(self))

        def render(**variables: Any) -> str:
            token = _budget.set(_Budget(_size(variables) + len(source), len(variables["messages"])))
            try:
                return template.render(**variables)
            finally:
                _budget.reset(token)

        return render

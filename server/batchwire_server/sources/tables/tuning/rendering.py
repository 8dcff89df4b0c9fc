"""A chat template in Jinja's sandbox, with the filters and globals that transformers gives it.

Rendering also traces where the output came from: each `{% generation %}` block, and each pass of a loop over the turns.
The trace adds statements that print nothing, so the text is the template's own.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

Span = tuple[int, int]  # Of characters.

_TRACE = "batchwire_trace"


class Trace:
    """One rendering. Text that a macro returns is printed all at once, so nothing is traced inside one."""

    def __init__(self) -> None:
        self.text = ""
        self.marked: list[Span] = []
        self.passes: list[Span] = []  # Those for an assistant's turn, where they printed anything.
        self.size = 0
        self._loop: int | None = None  # The outermost that is at a turn. One inside it only looks around.
        self._start: int | None = None

    def mark(self, text: str) -> str:
        """Blocks of one turn that touch are one span."""
        goes_on = self.marked and self.marked[-1][1] == self.size != self._start
        self.marked.append((self.marked.pop()[0] if goes_on else self.size, self.size + len(text)))
        return text

    def step(self, loop: int, item: Any) -> None:
        """A loop goes on to an item or, with `None`, is over."""
        if self._loop not in (None, loop):
            return
        if self._start is not None and self.size > self._start:
            self.passes.append((self._start, self.size))
        role = item.get("role") if isinstance(item, dict) else None
        self._loop = None if role is None else loop
        self._start = self.size if role == "assistant" else None


def render(source: str, variables: Mapping[str, Any], today: date) -> Trace:
    """Raises whatever the template does."""
    trace, parts = Trace(), []
    for part in compiled(source).generate({"strftime_now": today.strftime, **variables, _TRACE: trace}):
        parts.append(part)
        trace.size += len(part)
    trace.text = "".join(parts)
    return trace


def shared_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


@lru_cache(maxsize=16)
def compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Marks, loopcontrols])
    environment.filters.update(tojson=_to_json, trace_step=Trace.step)
    environment.globals["raise_exception"] = _raise
    # These would make a row differ from one reading to the next.
    del environment.filters["random"], environment.globals["lipsum"]
    tree = _Loops().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def _traced(name: str, *arguments: nodes.Expr) -> nodes.Filter:
    """As a filter, which costs a fraction of a call through the sandbox."""
    return nodes.Filter(nodes.Name(_TRACE, "load"), name, list(arguments), [], None, None)


class _Marks(Extension):
    """The `{% generation %}` block, by which a template says what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_block", [nodes.Name(_TRACE, "load")])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _block(self, trace: Trace, caller: Callable[[], str]) -> str:
        return trace.mark(caller())


class _Loops(NodeTransformer):
    """Has each loop report its items and its end."""

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        if not isinstance(node.target, nodes.Name):
            return [node]

        def step(item: nodes.Expr) -> nodes.Node:
            return nodes.ExprStmt(_traced("trace_step", nodes.Const(id(node)), item)).set_lineno(node.lineno)

        node.body.insert(0, step(nodes.Name(node.target.name, "load")))
        return [node, step(nodes.Const(None))]


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)

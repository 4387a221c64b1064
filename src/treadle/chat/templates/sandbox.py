"""Jinja in the dialect of transformers, with limits on what one rendering may cost."""

import json
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

MAX_CPU_SECONDS = 10
OWN_CHARS = 2**20  # what a template may print beside its input
MAX_GROWTH = 8  # and how many times the size of that input


class TooSlowError(TemplateError):
    """Another shape of the same conversation would only take as long again."""


def compile_template(source: str, constants: dict[str, str]) -> Template:
    environment = _environment()
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        _break_once_idle(loop)
        loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(environment)
    return environment.from_string(tree, globals=constants)


def run_template(template: Template, variables: dict[str, Any]) -> str:
    """Raises TemplateError, whatever goes wrong."""
    try:
        budget = _Budget(OWN_CHARS + MAX_GROWTH * len(repr(variables)))
        _budget.set(budget)
        return budget.join(template.generate(variables))
    except TemplateError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise TemplateError(f"{type(error).__name__}: {error}") from error


class _Budget:
    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._deadline = time.thread_time() + MAX_CPU_SECONDS
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        if self._steps % 64 == 0 and time.thread_time() > self._deadline:
            raise TooSlowError(f"it needs more than {MAX_CPU_SECONDS} s of CPU time for them")

    def join(self, pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            size += len(piece)
            if size > self._max_chars:
                raise TemplateError(f"it prints over {MAX_GROWTH} times as much as they hold")
            kept.append(piece)
        return "".join(kept)


_budget: ContextVar[_Budget] = ContextVar("budget")


@pass_context  # so that Jinja does not run it while compiling
def _timed(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.step()
        yield item


def _break_once_idle(loop: nodes.For) -> None:
    """Plain Jinja has no `break`, so a search idles through the rest once it has set a flag.

    Done for each message, that is quadratic. An idle round cannot clear the flag, so leaving the
    loop there changes no output.
    """
    if len(loop.body) != 1 or loop.else_ or not isinstance(branch := loop.body[0], nodes.If):
        return
    flag = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
    if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
        return
    varying = [loop.target, *loop.target.find_all(nodes.Name)]
    if flag.node.name in {"loop", *(name.name for name in varying if isinstance(name, nodes.Name))}:
        return
    if not branch.body:
        branch.body = [nodes.Break(lineno=loop.lineno)]
    elif not branch.elif_ and not branch.else_:
        branch.else_ = [nodes.Break(lineno=loop.lineno)]


class _GenerationTag(Extension):
    """`{% generation %}` marks what a model is trained on. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _PublicNamespace(Namespace):
    """Jinja's own would let a template define the private attributes that Python code trusts."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise TemplateError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own escapes HTML and sorts keys
    environment.filters["_timed"] = _timed
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        namespace=_PublicNamespace,
    )
    return environment


@pass_context
def _to_json(_: Context, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    layout = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **layout)
    if encoder.indent is None:
        return encoder.encode(value)
    return _budget.get().join(encoder.iterencode(value))  # indenting multiplies size by depth


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)

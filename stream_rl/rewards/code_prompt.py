"""What a coding task's prompt gives the solution and the tests: its imports, and the helpers that it defines."""

import ast
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_FIELDS = ("prompt", "question", "starter_code")
_FENCED = re.compile(r"```(?:python3?|py)?[ \t]*\r?\n(.*?)(?:```|\Z)", re.DOTALL)
_IMPORT = re.compile(r"^(?:import [\w.]+|from [\w.]+ import )[^\n]*", re.MULTILINE)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Prompt(NamedTuple):
    prelude: tuple[str, ...] = ()
    """The statements that run before the solution."""
    helpers: tuple[str, ...] = ()
    """The statements that run before the tests. Classes are left out, so that both sides use the solution's."""
    asked_for: str | None = None
    """The function or class that the prompt leaves to be written."""


def prompt_of(task: Mapping[str, Any], entry_point: str | None) -> Prompt:
    texts = dict.fromkeys(task[field] for field in _FIELDS if isinstance(task.get(field), str))
    prompts = [_read(text, entry_point) for text in texts]
    return Prompt(
        tuple(dict.fromkeys(statement for prompt in prompts for statement in prompt.prelude)),
        tuple(dict.fromkeys(statement for prompt in prompts for statement in prompt.helpers)),
        next((prompt.asked_for for prompt in prompts if prompt.asked_for), None),
    )


@functools.lru_cache(256)  # every episode of a group has the same prompt
def _read(text: str, entry_point: str | None) -> Prompt:
    statements = _statements(text)
    if statements is None:  # it is prose, perhaps around code
        statements = [node for block in _FENCED.findall(text) for node in _statements(block) or ()]
        start = re.search(r"^(?:import|from|def|class) ", text, re.MULTILINE)
        statements = statements or (start and _statements(text[start.start() :])) or []
        statements = statements or [node for line in _IMPORT.findall(text) for node in _statements(line) or ()]
    definitions = [node for node in statements if isinstance(node, (*_FUNCTIONS, ast.ClassDef))]
    unwritten = [node.name for node in definitions if _is_unwritten(node)]
    # Where nothing is left unwritten, the code may be there to be mended, so none of it is taken as right.
    is_to_complete = bool(unwritten) or any(node.name == entry_point for node in definitions)
    prelude, helpers = [], []
    for node in statements:
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        is_constant = isinstance(node, ast.Assign | ast.AnnAssign) and _is_constant(node)
        # A class with empty methods may be an abstract base, unless it is the very thing that is asked for.
        left_out = unwritten[-1:] if isinstance(node, ast.ClassDef) else unwritten
        is_helper = node in definitions and getattr(node, "name", None) not in (entry_point, *left_out)
        if is_import or (is_to_complete and (is_constant or is_helper)):
            prelude.append(ast.unparse(node))
            # The solution may change a variable, and the tests must then see its value.
            if is_import or isinstance(node, _FUNCTIONS):
                helpers.append(prelude[-1])
    return Prompt(tuple(prelude), tuple(helpers), unwritten[-1] if unwritten else None)


def _statements(source: str) -> list[ast.stmt] | None:
    """The statements of some source, which may end in a signature without a body. None if it is not Python."""
    for ending in ("", "\n        pass"):
        try:
            return ast.parse(source.rstrip() + ending).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    return None


def _is_constant(assignment: ast.AST) -> bool:
    """An assignment with a call in it is more likely an example of use, and may read input or never end."""
    calls = [ast.unparse(node.func) for node in ast.walk(assignment) if isinstance(node, ast.Call)]
    return all(call in ("float", "set", "frozenset", "dict", "TypeVar", "namedtuple", "re.compile") for call in calls)


def _is_unwritten(node: ast.stmt) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(isinstance(member, _FUNCTIONS) and _is_unwritten(member) for member in node.body)
    return isinstance(node, _FUNCTIONS) and all(
        isinstance(statement, ast.Pass | ast.Import | ast.ImportFrom)
        or (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
        or (isinstance(statement, ast.Raise) and "NotImplemented" in ast.unparse(statement))
        for statement in node.body
    )

"""Running a model's code inside the sandbox: as a script, or as a module whose functions are then called."""

import ast
import builtins
import contextlib
import linecache
import os
import sys
import types
from typing import Any

# Sites with `class Solution` problems import these for the solver, so published solutions do not.
_USUAL_MODULES = ("typing", "collections", "functools", "itertools", "heapq", "bisect", "math", "string", "re", "sys")
_FILES = ("main.py", "tests.py", "prompt.py")


def parse(source: str, file: str) -> ast.Module:
    """Parse source, and let tracebacks quote its lines although no such file exists."""
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    return ast.parse(source, file)


def run_prelude(statements: list[str], namespace: dict[str, Any]) -> None:
    """Run the imports and definitions that the task's prompt showed."""
    for statement in statements:
        # A prompt may mention what is not installed or not yet defined. Code that needs it fails where it is used.
        with contextlib.suppress(ImportError, NameError, AttributeError, TypeError, SyntaxError):
            exec(compile(statement, "prompt.py", "exec"), namespace)


def load(job: dict[str, Any], name: str) -> types.ModuleType:
    """Run the job's code as the module `name`. With the job's `echo`, print the value of its last expression."""
    module = sys.modules[name] = types.ModuleType(name)
    namespace = vars(module)
    if job.get("usual_imports"):
        for usual in map(__import__, reversed(_USUAL_MODULES)):
            if usual.__name__ not in ("re", "sys"):
                namespace.update({k: v for k, v in vars(usual).items() if k[0] != "_" and not hasattr(builtins, k)})
        namespace.update({usual: sys.modules[usual] for usual in _USUAL_MODULES})
    run_prelude(job.get("prelude", []), namespace)
    tree = parse(job["code"], "main.py")
    last = tree.body.pop() if job.get("echo") and tree.body and isinstance(tree.body[-1], ast.Expr) else None
    future = namespace.get("annotations")  # the prompt's `from __future__ import annotations` holds for the code too
    exec(compile(tree, "main.py", "exec", getattr(future, "compiler_flag", 0)), namespace)
    if last is not None:
        exec(compile(ast.Interactive([last]), "main.py", "single"), namespace)
    return module


def find_function(module: types.ModuleType, name: str | None) -> Any:
    """The function or `Solution` method of this name. Without a name, the last one that the code defines."""
    solution = vars(module).get("Solution")
    if name is None:
        tree = ast.parse("".join(linecache.getlines("main.py")))
        methods = [m for c in tree.body if isinstance(c, ast.ClassDef) and c.name == "Solution" for m in c.body]
        functions, methods_named = (
            [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
            for nodes in (tree.body, methods)
        )
        # A class's helpers usually follow the method that was asked for.
        name = next(iter(functions[::-1] + [method for method in methods_named if method[0] != "_"]), None)
    if name is None:
        raise NameError("the code defines no function")
    own = vars(module).get(name)
    if solution is not None and hasattr(solution, name) and getattr(own, "__module__", None) != module.__name__:
        return getattr(solution(), name)
    if own is None:
        raise NameError(f"the code does not define {name!r}")
    return own


def print_results(job: dict[str, Any]) -> None:
    """Call a function with each of the job's lists of arguments, and print each result as a line of JSON."""
    import json

    sys.set_int_max_str_digits(0)
    with open(os.dup(1), "w") as results:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what the function prints is not a result
        module = load(job, "solution")
        for arguments in job["calls"]:
            result = find_function(module, job["function"])(*arguments)
            print(json.dumps(result, default=_as_json), file=results, flush=True)


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    return list(value) if hasattr(value, "__iter__") else float(value)


def explain(error: BaseException) -> str:
    """A short traceback that shows the model's code and the tests, and none of the sandbox."""
    import traceback

    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in _FILES][-3:]
    heading = ["Traceback (most recent call last):\n"] if frames else []
    return "".join([*heading, *traceback.format_list(frames), *traceback.format_exception_only(error)])

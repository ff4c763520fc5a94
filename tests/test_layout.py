"""Rules for the source tree that import-linter does not cover."""

import ast
import collections
from pathlib import Path

import onnxjit

PACKAGE = Path(onnxjit.__file__).parent
FOREIGN = {"_cl", "_Program", "_build", "_cfn", "_getframe", "_replace", "_asdict", "_fields"}
"""Private names of pyopencl, of llvmlite and of Python itself."""


def foreign_private_names(source):
    """The private names that a module imports or uses on an object, and does not define."""
    own, used = set(FOREIGN), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Attribute(ast.Name("self"), name) | ast.Constant(str(name)):
                own.add(name)
            case ast.Attribute(_, name):
                used.add(name)
            case ast.ImportFrom(_, names):
                used.update(alias.name for alias in names)
    return {name for name in used - own if name.startswith("_") and not name.endswith("__")}


def test_no_module_uses_the_private_names_of_another():
    assert foreign_private_names("from a import _b\nx._c, self._d, x._d") == {"_b", "_c"}
    found = {x: foreign_private_names(x.read_text("utf-8")) for x in PACKAGE.rglob("*.py")}
    assert not {path: names for path, names in found.items() if names}


def test_no_folder_but_that_of_operators_has_over_twenty_modules():
    counts = collections.Counter(x.parent for x in PACKAGE.rglob("*.py") if "ops" not in x.parts)
    assert max(counts.values()) <= 20, counts.most_common(1)

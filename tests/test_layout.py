"""Rules for the source tree that import-linter does not cover."""

import ast
import collections
import re
from pathlib import Path

import onnxjit
from bench.operators import CASES, NOT_TIMED
from onnxjit.compiler.frontend.registry import OPERATORS

PACKAGE = Path(onnxjit.__file__).parent
FOREIGN = {
    "compiler/render/objects.py": ("llvmlite", {"_cfn"}),
    "devices/opencl/driver.py": ("pyopencl", {"_cl", "_Program", "_build"}),
    "ray/ports.py": ("ray", {"_private"}),
    "system/base.py": ("numpy", {"_core", "_multiarray_umath"}),
}
"""For each library whose private names are used, the one module that may, and those names."""

PUBLIC = {"_replace", "_asdict", "_fields", "_exit"}
"""Named tuples and `os` document these."""


def foreign_private_names(source):
    """The private names that a module imports or uses on an object, and does not define."""
    own, used = set(PUBLIC), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Constant(str(name)) if re.fullmatch(r"(?!onnxruntime|_)\w+(\.\w+)+", name):
                used.update(name.split("."))
            case ast.Attribute(ast.Name("self"), name) | ast.Constant(str(name)):
                own.add(name)
            case ast.Attribute(_, name):
                used.add(name)
            case ast.ImportFrom(_, names):
                used.update(alias.name for alias in names)
    return {name for name in used - own if name.startswith("_") and not name.endswith("__")}


def test_no_module_uses_the_private_names_of_another():
    assert foreign_private_names("from a import _b\nx._c, self._d, x._d") == {"_b", "_c"}
    found = {
        path.relative_to(PACKAGE).as_posix(): names
        for path in PACKAGE.rglob("*.py")
        if (names := foreign_private_names(path.read_text("utf-8")))
    }
    assert found == {path: names for path, (_, names) in FOREIGN.items()}


def test_a_library_whose_private_names_are_used_has_an_upper_bound():
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    for library, _ in FOREIGN.values():
        assert re.search(rf'"{library}(\[[\w,]+\])?>=[\d.]+,<', project), library


def test_no_folder_but_that_of_operators_has_over_twenty_modules():
    counts = collections.Counter(x.parent for x in PACKAGE.rglob("*.py") if "ops" not in x.parts)
    assert max(counts.values()) <= 20, counts.most_common(1)


def test_the_wide_benchmark_has_a_case_for_every_operator():
    cases = [case for family in CASES.values() for case in family]
    names = " ".join([*(case.operator for case in cases), *NOT_TIMED])
    assert set(OPERATORS) <= set(names.split())
    assert len({case.name for case in cases}) == len(cases)

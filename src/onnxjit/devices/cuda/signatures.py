"""Finds the kernels of a user's CUDA C, and their parameters.

The driver knows only their sizes. So the compiler is asked, which sees through macros and typedefs:
each kernel's parameters become numbers in the name of a template.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from onnxjit.devices.base import Parameter, ParameterKind
from onnxjit.devices.cuda import nvrtc

_SIGNED = {"char": "i1", "short": "i2", "int": "i4", "longlong": "i8"}
_VECTORS = _SIGNED | {f"u{name}": f"u{code[1]}" for name, code in _SIGNED.items()}
_VECTORS |= {"float": "f4", "double": "f8"}
_SCALARS = {"bool": "?", "char": "i1", "signed char": "i1", "unsigned char": "u1", "__half": "f2"}
_SCALARS |= {"short": "i2", "unsigned short": "u2", "int": "i4", "unsigned int": "u4"}
_SCALARS |= {"long": "l", "unsigned long": "L", "long long": "i8", "unsigned long long": "u8"}
_SCALARS |= {"float": "f4", "double": "f8"}

_TYPES = [
    ("struct", "", 1),
    ("void", "", 1),
    *((name, code, 1) for name, code in _SCALARS.items()),
    *(
        (f"{x}{n}", code, n)
        for x, code in _VECTORS.items()
        for n in (2, 3, 4)
        if n < 4 or code[1] < "8"
    ),
]
"""CUDA's types, each with NumPy's code for its elements and with its lanes."""

_KINDS: Sequence[ParameterKind] = ("value", "written", "read")

_PROBE = """
struct __half;
namespace onnxjit_probe {
template <class T> struct element { static const int type = 0; };
ELEMENTS
template <int...> struct list {};
template <class T> struct one { typedef list<0, element<T>::type, (int)sizeof(T)> type; };
template <class T> struct one<T *> { typedef list<1, element<T>::type, 8> type; };
template <class T> struct one<const T *> { typedef list<2, element<T>::type, 8> type; };
template <class Done, class... Rest> struct join { typedef Done type; };
template <int... A, int... B, class... Rest>
struct join<list<A...>, list<B...>, Rest...> : join<list<A..., B...>, Rest...> {};
template <class F> struct all;
template <class... A> struct all<void(A...)> : join<list<>, typename one<A>::type...> {};
template <class L> __global__ void probe() {}
}
"""
_ELEMENTS = "\n".join(
    f"template <> struct element<{name}> {{ static const int type = {number}; }};"
    for number, (name, _, _) in list(enumerate(_TYPES))[1:]
)


def tables(
    source: str, ptx: str, architecture: int, options: Sequence[str]
) -> dict[str, tuple[Parameter, ...]]:
    """The parameters of each kernel with a plain name: no templates, overloads or namespaces."""
    found = Counter(map(_plain_name, re.findall(r"\.entry\s+([\w$]+)", ptx)))
    names = [name for name, count in found.items() if name and count == 1]
    asked = [f"onnxjit_probe::probe<onnxjit_probe::all<decltype(::{x})>::type>" for x in names]
    probed = nvrtc.compile_cuda(
        source + _PROBE.replace("ELEMENTS", _ELEMENTS), architecture, options, asked
    )
    return {
        name: _parameters(source, name, list(map(int, re.findall(r"Li(\d+)E", mangled))))
        for name, mangled in zip(names, probed.names, strict=True)
    }


def _plain_name(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    if not (mangled := re.fullmatch(r"_Z(\d+)(.*)", symbol)):
        return ""
    name, rest = mangled[2][: int(mangled[1])], mangled[2][int(mangled[1]) :]
    return "" if rest.startswith("I") else name


def symbol_of(name: str, cubin: bytes) -> str:
    """Without `extern "C"`, the driver knows a kernel by its mangled name."""
    own = re.escape(name.encode())
    found = re.search(rb"\.text\.(%s|_Z%d%s(?!I)\w*)\0" % (own, len(name), own), cubin)
    return found[1].decode() if found else name


def _parameters(source: str, function: str, numbers: Sequence[int]) -> tuple[Parameter, ...]:
    rows = [numbers[start : start + 3] for start in range(0, len(numbers), 3)]
    declared = re.search(rf"__global__[^;{{]*?\b{re.escape(function)}\s*\(([^()]*)\)", source)
    names = re.findall(r"(\w+)\s*(?:\[\w*\]\s*)?(?:,|$)", declared[1]) if declared else []
    if len(names) != len(rows):
        names = [f"argument{position}" for position in range(len(rows))]
    return tuple(
        Parameter(name, spelled + "*" * bool(kind), _KINDS[kind], dtype, lanes, size)
        for name, (kind, number, size) in zip(names, rows, strict=True)
        for spelled, dtype, lanes in [_TYPES[number]]
    )

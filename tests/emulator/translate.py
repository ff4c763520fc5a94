"""Rewrites the things in CUDA C that no header can give a meaning: PTX and shared arrays."""

import itertools
import re

from onnxjit.devices.cuda.signatures import _plain_name

_FUNCTIONS = {
    "cvt.f32.f16": "widen_half",
    "cvt.rn.f16.f32": "round_half",
    "cvt.rna.tf32.f32": "round_tf32",
    "cvt.rn.tf32.f32": "round_tf32_to_even",
    "cvt.rn.f16x2.f32": "pack_f16",
    "cvt.rn.bf16x2.f32": "pack_bf16",
    "ex2.approx.f32": "ex2",
}
_REGISTERS = r"\{([^}]*)\}"
_MMA = r"mma\.sync\.aligned\.m(8|16)n8k(8|16|32)\.row\.col\.([fs]32)\.(f16|bf16|tf32|s8)\.\4\.\3"
_WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(8|16|32)\.[fs]32\.(f16|bf16|tf32|s8)\.\3"
_ASM = r'asm(?: volatile)?\("([^"]*)"\s*:([^:;]*):([^:;]*)(?::\s*"memory")?\);'
_SHARED = r"(extern\s+)?__shared__\s+(?:__align__\((\d+)\)\s+)?([^;\[]+?)\s*(\w+)((?:\[[^\]]*\])*);"
_MAIN_LOOP = '_Pragma("unroll 1") for (;;)'


def to_host(source, ptx, name=""):
    """The PTX that NVRTC made of the source says which kernels it has, and their limits."""
    numbers = itertools.count()

    def shared(found):
        dynamic, alignment, element, name, sizes = found.groups()
        if dynamic:
            return f"auto {name} = ({element} *)emulated_dynamic_shared({alignment or 16});"
        place = f"emulated_shared({next(numbers)}, sizeof({element}{sizes}), {alignment or 16})"
        return f"auto &{name} = *({element} (*){sizes}){place};"

    text = re.sub(_ASM, _instruction, source).replace(_MAIN_LOOP, "for (MainLoop counted;;)")
    parts = [re.sub(_SHARED, shared, text)]
    for symbol, body in re.findall(r"\.entry\s+(\w+)(.*?)^}", ptx, re.DOTALL | re.MULTILINE):
        threads = [*re.findall(r"\.maxntid (\d+)", body), 1024][0]
        size = sum(map(int, re.findall(r"\.shared \.align \d+ \.b8 \S+\[(\d+)\]", body)))
        if function := _plain_name(symbol):
            described = f'Described<{function}>::with({threads}, {size}, "{name or symbol}")'
            parts.append(f'extern "C" const Kernel described_{symbol} = {described};')
    return "\n".join(parts)


def _instruction(found):
    template, *constraints = found.groups()
    operands = re.findall(r'"[=+]?\w"\(((?:[^()]|\([^()]*\))*)\)', " ".join(constraints))
    operands = [re.sub(r"shared_address\((\w+)\)", r"\1", x) for x in operands]
    text = re.sub(r"%(\d+)", lambda number: operands[int(number[1])], template)
    if test := re.fullmatch(r"\{ \.reg \.pred p; setp\.ne\.b32 p, (.*), 0; (.*), p; \}", text):
        text = f"{test[2]}, {test[1]};"
    for pattern, meaning in _MEANINGS.items():
        if parts := re.fullmatch(f"{pattern};", text):
            return meaning(*parts.groups())
    raise ValueError(f"The emulator does not know {template!r}.")


def _collective(kind, results, a, b="", element="f16", rows=0, depth=0):
    def addresses(registers):
        return ", ".join(f"&{x}" for x in registers.split(", ") if x)

    a = a if "ldmatrix" in kind else addresses(a)
    fields = f"{rows}, {depth}, {{{addresses(results)}}}, {{{a}}}, {{{addresses(b)}}}"
    return f"emulated_collective(__LINE__, {{Collective::{kind}, Element::{element}, {fields}}});"


def _mma(rows, depth, _, element, results, a, b, sums):
    assert sums == results
    return _collective("mma", results, a, b, element, rows, depth)


def _wgmma(columns, depth, element, results, a, descriptor, flags):
    """Each warp's part is a row of `mma`s."""
    assert results == ", ".join(f"r.x[{i}]" for i in range(int(columns) // 2))
    sums = ", ".join(f"r.x[4*j+{i}]" for i in range(4))
    read = f"emulated_read_matrix(w, {descriptor}, j, {int(flags == '1, 1, 1, 1')});"
    product = _collective("mma", sums, a, "w[0], w[1]", element, 16, depth)
    return f"for (int j = 0; j < {columns} / 8; j++) {{ unsigned w[2]; {read} {product} }}"


def _products(before, after):
    return f"emulated_products(Products::{before}, Products::{after});".format


_MEANINGS = {
    rf"({'|'.join(map(re.escape, _FUNCTIONS))}) (\S+), (.*)": (
        lambda opcode, r, operands: f"{r} = emulated_{_FUNCTIONS[opcode]}({operands});"
    ),
    f"{_MMA} {', '.join([_REGISTERS] * 4)}": _mma,
    rf"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16 {_REGISTERS}, \[(.*)\]": (
        lambda trans, r, a: _collective("transposed_" * bool(trans) + "ldmatrix", r, a)
    ),
    r"shfl\.sync\.bfly\.b32 (\S+), (\S+), (\S+), 31, -1": lambda *x: _collective("shuffle", *x),
    r"atom\.global\.exch\.b32 (\S+), \[(.*)\], (\S+)": "{0} = *{1}, *{1} = {2};".format,
    r"atom\.global\.max\.s32 (\S+), \[(.*)\], (\S+)": (
        "{0} = *{1}, *{1} = {0} < {2} ? {2} : {0};".format
    ),
    r"cp\.async\.cg\.shared\.global \[(.*)\], \[(.*)\], 16, (.*)": (
        "emulated_copy({}, {}, {});".format
    ),
    rf"{_WGMMA} {_REGISTERS}, {_REGISTERS}, (\w+), (1|1, 1, 1|1, 1, 1, [01])": _wgmma,
    r"wgmma\.fence\.sync\.aligned": _products("none", "begun"),
    r"wgmma\.commit_group\.sync\.aligned": _products("begun", "committed"),
    r"wgmma\.wait_group\.sync\.aligned 0": _products("committed", "none"),
    r"fence\.proxy\.async\.shared::cta": "emulated_proxy_fence();".format,
    r"bfe\.u32 (\S+), (\S+), 4, 14": "{} = emulated_matrix_address({});".format,
    r"mov\.b32 (\S+), (\S+)": "{} = {};".format,
    r"cp\.async\.commit_group": "emulated_commit();".format,
    r"cp\.async\.wait_group (\d)": "emulated_wait({});".format,
}

"""The instruction sets that code is made for, from what mocked systems and processors report."""

import sys
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

from onnxjit.compiler import target
from onnxjit.compiler.dtypes import I8, I16

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these are POSIX systems")

ARM, X86 = "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"
NEON, DOTPROD, I8MM_AND_BF16 = 0b11, 1 << 20, 0b11 << 13


@pytest.fixture
def found(monkeypatch):
    def on(triple, cpu, reported, hwcap=0, hwcap2=0):
        from onnxjit.system.linux import Linux

        system = Linux()
        system.libc = SimpleNamespace(getauxval=lambda x: {16: hwcap, 26: hwcap2}[x.value])
        monkeypatch.setattr(target, "host", system)
        monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
        features = {x[1:]: x[0] == "+" for x in reported.split()}
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
        return target.host_target.__wrapped__()

    return on


def division(chosen):
    """The assembly that divides two vectors, which has a wider instruction wherever LLVM may."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    kind = "<4 x i32>" if chosen.is_arm else "<16 x float>"
    module = llvm.parse_assembly(f"""define {kind} @f({kind} %a, {kind} %b) {{
        %c = {"sdiv" if chosen.is_arm else "fdiv"} {kind} %a, %b
        ret {kind} %c }}""")
    machines = llvm.Target.from_triple(chosen.triple)
    return machines.create_target_machine(chosen.cpu, chosen.features).emit_assembly(module)


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "expected"),
    [(0, 0, (I16, False)), (DOTPROD, 0, (I8, False)), (DOTPROD, I8MM_AND_BF16, (I8, True))],
)
def test_arm_takes_its_dot_products_from_the_kernel(found, hwcap, hwcap2, expected):
    chosen = found(ARM, "neoverse-v1", "+neon +fp-armv8 +crc", NEON | hwcap, hwcap2)
    assert (chosen.quantized, chosen.multiplies_matrices(I8)) == expected
    assert chosen.multiplies_bfloat16 == expected[1]
    assert ("-dotprod" in chosen.features) == (not hwcap), "the name alone would turn it on"


@pytest.mark.parametrize(("cpu", "reported"), [("generic", "+sve2"), ("neoverse-v2", "")])
def test_no_scalable_vectors_come_from_a_report_or_a_name(found, cpu, reported):
    assert "z0.s" in division(target.describe(ARM, cpu, reported))
    assert "z0.s" not in division(found(ARM, cpu, reported, NEON))


@pytest.mark.parametrize(
    ("hidden", "register", "width"),
    [("", "zmm", 64), ("avx512f", "ymm", 32), ("avx2", "ymm", 32), ("avx", "xmm", 16)],
)
def test_a_feature_is_not_used_without_its_prerequisite(found, hidden, register, width):
    every = "sse4.2 avx avx2 fma f16c avx512f avx512bw avx512vnni avx512bf16 avx512vbmi"
    chosen = found(X86, "x86-64", " ".join("+-"[x == hidden] + x for x in every.split()))
    assert chosen.vector_bytes == width
    assert chosen.has("avx512vnni") == chosen.multiplies_bfloat16 == (not hidden)
    assert {x for x in ("xmm", "ymm", "zmm") if x in division(chosen)} == {register}


def test_a_mac_reports_only_what_it_knows(monkeypatch):
    from onnxjit.system.macos import MacOS

    values = {"hw.optional.arm.FEAT_DotProd": b"\1\0\0\0", "hw.optional.arm.FEAT_I8MM": bytes(4)}
    monkeypatch.setattr(MacOS, "sysctl", lambda _, name: values.get(name, b""))
    assert MacOS().arm_features() == {"dotprod": True, "i8mm": False}

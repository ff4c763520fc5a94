"""Turns models' plans into the catalog, the kernels and the files of weights."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxjit.devices.cpu.abi import Block, Register
from onnxjit.devices.cpu.levels import X86, Platform
from onnxjit.devices.cpu.linker import lay_out
from onnxjit.devices.cpu.program import BaseSlots
from onnxjit.export import refusals
from onnxjit.export.assumptions import Failures, inputs_assumed
from onnxjit.export.formats.contents import PAGE, padded
from onnxjit.export.library import records
from onnxjit.export.library.language import Blob
from onnxjit.export.library.processor import probes
from onnxjit.export.library.records import NONE
from onnxjit.export.library.tensors import TYPES
from onnxjit.export.originals import files_of
from onnxjit.export.rehearsal import Rehearsal
from onnxjit.plan.interface import Interface, Port
from onnxjit.plan.records import ENTROPY, HOST, Array, DType, Plan, State
from onnxjit.runtime.residency import own_outputs
from onnxjit.storage import archive
from onnxjit.storage.bundle import Weight

Fields = dict[str, Any]

_CODES = {dtype: code for code, dtype in TYPES.items()}


class _Weights:
    """A model's file of weights. Equal ones are written once, whichever level they are for."""

    def __init__(self, file: BinaryIO) -> None:
        self.writer, self._offsets = archive.Writer(file), dict[bytes, int]()
        self._uploaded = weakref.WeakKeyDictionary[Hashable, int]()

    def add_uploaded(self, weight: Weight) -> int:
        """Variants share most of their weights, so each is read only once."""
        if weight.memory not in self._uploaded:
            self._uploaded[weight.memory] = self.add(weight.content())
        return self._uploaded[weight.memory]

    def add(self, array: Array) -> int:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        if (key := hashlib.sha256(content).digest()) not in self._offsets:
            self._offsets[key] = self.writer.add(f"weight/{len(self._offsets)}", [content])
        return self._offsets[key]


class _Kernels:
    """The code of one level, which all models and variants share."""

    def __init__(self) -> None:
        self._routines: dict[bytes, None] = {}
        self._patches: dict[tuple[bytes, str], list[Fields]] = {}

    def patches(self, plan: Plan) -> Iterable[Fields]:
        """Each gets its offset when the code is laid out."""
        module = plan.devices[HOST].module
        self._routines |= dict.fromkeys(module.routines)
        pairs = zip(module.functions, module.objects, strict=True)
        found = {entry.name: (code, entry.symbol) for entry, code in pairs}
        for register, name in plan.bytecode.kernels if plan.bytecode else ():
            self._patches.setdefault(found[name], []).append(patch := {"register": register})
            yield patch

    def laid_out(self, start: int) -> bytes:
        image, offsets = lay_out([code for code, _ in self._patches], list(self._routines))
        for ((_, symbol), patches), found in zip(self._patches.items(), offsets, strict=True):
            for patch in patches:
                patch["source"] = start + found[symbol]
        return image


class Catalog:
    def __init__(self, platform: Platform) -> None:
        self._platform, self._kernels = platform, [_Kernels() for _ in platform.levels]
        self._models: list[Fields] = []
        self._names: list[str] = []
        self.math: list[str] = []

    def add(self, path: Path, rehearsal: Rehearsal, weights_path: Path) -> None:
        """Compiles a model for each level, and writes its weights."""
        variants, builds = rehearsal.variants, []
        interface, about = variants.interface, variants.interface.metadata
        with weights_path.open("wb") as file:
            weights = _Weights(file)
            for level, kernels in zip(self._platform.levels, self._kernels, strict=True):
                plans = [(x.plan, own) for x, (own,) in rehearsal.compiled(self._platform, level)]
                plans.sort(key=lambda pair: -len(pair[0].shared))
                for plan, _ in plans:
                    refusals.require_native(path.name, plan, interface)
                fields = [self._plan(*pair, interface, kernels, weights) for pair in plans]
                blocks = max(len(plan.externals) for plan, _ in plans) - Block.SCRATCH
                builds.append({"plans": fields, "blocks": blocks})
                del plans
            digest, size = weights.writer.finish({}), file.tell()
        each = (" and ".join(inputs_assumed(x, interface)) for x in rehearsal.plans if not x.shared)
        cases = ", or ".join(x or "only the required inputs are fed" for x in dict.fromkeys(each))
        texts = "producer_name", "graph_name", "domain", "description", "graph_description"
        self._names.append(repr(path.name))
        self._models.append(
            {
                "files": list(files_of(variants, path)),
                "weights_name": weights_path.name,
                "weights_size": size,
                "weights_digest": digest,
                "inputs": [_port(x, not x.is_optional) for x in interface.inputs]
                + [_port(x, False) for x in interface.overridable],
                "plain_inputs": len(interface.inputs),
                "outputs": [_port(x, False) for x in interface.outputs],
                "states": _shared([x for x in variants.summary.states if not x.appends], interface),
                "builds": builds,
                "compiled_in": f"The plans assume that {cases}.",
                "metadata": [{"key": k, "value": v} for k, v in about.custom_metadata_map.items()],
                **{name: getattr(about, name) for name in (*texts, "version")},
            }
        )

    def finish(self) -> tuple[bytes, bytes]:
        """The catalog's bytes, and the kernels of all levels."""
        code = probes(self._platform.system) if self._platform.machine == X86 else b""
        for level in self._kernels:
            code = padded(code, PAGE)
            code += level.laid_out(len(code))
        blob = Blob()
        blob.content += bytes(8 * records.Catalog.WORDS)
        head = records.Catalog.packed(blob, models=self._models, names=", ".join(self._names))
        return head + blob.content[len(head) :], code

    def _plan(
        self,
        plan: Plan,
        own: Sequence[Weight],
        interface: Interface,
        kernels: _Kernels,
        weights: _Weights,
    ) -> Fields:
        code, slots, inputs = plan.bytecode, BaseSlots(len(plan.externals), 0), _inputs(interface)
        assert code
        self.math += (name for name in code.library if name not in self.math)
        offsets = enumerate(map(weights.add_uploaded, own), Register.BASES + slots.weights)
        narrow = (registers := np.frombuffer(code.registers, np.int64)).astype(np.int32)
        handed_over, failures = own_outputs(plan), Failures(plan)
        return {
            "instructions": code.instructions,
            "register_count": len(registers),
            "registers": narrow.tobytes(),
            "wide": _patches({int(x): registers[x] for x in np.flatnonzero(narrow != registers)}),
            "kernels": list(kernels.patches(plan)),
            "weights": _patches(dict(offsets)),
            "math": _patches({x: self.math.index(name) for name, x in code.library.items()}),
            "own": _patches({Register.BASES + slots.faults: 8 * code.faults}),
            "blocks": list(code.blocks.values()),
            "externals": [_external(x.dtype) for x in plan.externals],
            "constants": [
                {"external": index, "sizes": x.shape, "offset": weights.add(x)}
                for index, x in plan.constants.items()
            ],
            "entropy": plan.inputs.get(ENTROPY, NONE),
            "inputs": [plan.inputs.get(name, NONE) for name in inputs],
            "outputs": [
                {"external": plan.outputs[x.name], "is_own": x.name in handed_over}
                for x in interface.outputs
            ],
            "made": sorted(plan.made),
            "fixed": [
                {"port": inputs.index(name), "sizes": x.shape, "content": x.tobytes()}
                for name, x in plan.fixed.items()
            ],
            "shared": _shared(plan.shared, interface),
            "exits": list(failures.exits()),
            "faults": list(failures.faults()),
        }


def _inputs(interface: Interface) -> list[str]:
    return [port.name for port in (*interface.inputs, *interface.overridable)]


def _patches(sources: Mapping[int, int]) -> list[Fields]:
    return [{"register": register, "source": x} for register, x in sources.items()]


def _external(dtype: DType | None) -> Fields:
    code, size = (0, 0) if dtype is None else (_CODES.get(dtype, 0), dtype.itemsize)
    return {"type": code, "item_bytes": size}


def _shared(states: Iterable[State], interface: Interface) -> list[Fields]:
    inputs, outputs = _inputs(interface), [port.name for port in interface.outputs]
    return [{"input": inputs.index(x.input), "output": outputs.index(x.output)} for x in states]


def _port(declared: Port, is_required: bool) -> Fields:
    port = declared.given
    shape = port.shape or ()
    return {
        "name": declared.name,
        "type": _external(port.dtype)["type"],
        "rank": NONE if port.shape is None else len(shape),
        "sizes": [size if isinstance(size, int) else NONE for size in shape],
        "size_names": [{"text": size if isinstance(size, str) else ""} for size in shape],
        "is_required": is_required,
    }

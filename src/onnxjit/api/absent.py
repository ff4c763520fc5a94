"""The classes and functions of ONNX Runtime's module that only refuse, with their enums."""

from __future__ import annotations

import enum

from onnxjit.api import refusals


def _refused(name: str, advice: str) -> type:
    return refusals.Refused(name, (), {"advice": advice, "__module__": __name__})


AdapterFormat = _refused("AdapterFormat", refusals.NO_ADAPTERS)
LoraAdapter = _refused("LoraAdapter", refusals.NO_ADAPTERS)
ModelPackage = _refused("ModelPackage", refusals.NO_PACKAGES)
ModelPackageComponentContext = _refused("ModelPackageComponentContext", refusals.NO_PACKAGES)
ModelPackageContext = _refused("ModelPackageContext", refusals.NO_PACKAGES)
ModelPackageOptions = _refused("ModelPackageOptions", refusals.NO_PACKAGES)
OrtEpAssignedNode = _refused("OrtEpAssignedNode", refusals.USE_EXPLAIN)
OrtEpAssignedSubgraph = _refused("OrtEpAssignedSubgraph", refusals.USE_EXPLAIN)
OrtEpContextData = _refused("OrtEpContextData", refusals.NO_CONTEXTS)
OrtEpContextDataBuffer = _refused("OrtEpContextDataBuffer", refusals.NO_CONTEXTS)
OrtExternalInitializerInfo = _refused("OrtExternalInitializerInfo", refusals.ONE_DATA_FILE)
OrtSyncStream = _refused("OrtSyncStream", refusals.OWN_QUEUES)
SparseTensor = _refused("SparseTensor", refusals.NO_SPARSE_TENSORS)

register_execution_provider_library = refusals.refusing("plug-in providers", refusals.NO_PLUGINS)
unregister_execution_provider_library = register_execution_provider_library


class ModelPackageWriteMode(enum.IntEnum):
    PRESERVE, DENSE = range(2)


class OrtSparseFormat(enum.IntEnum):
    ORT_SPARSE_UNDEFINED, ORT_SPARSE_COO, ORT_SPARSE_CSRC, ORT_SPARSE_BLOCK_SPARSE = 0, 1, 2, 4

"""ONNX Runtime's converters, quantizers and optimizers, each called as its manual says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16, optimizer

Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Subject:
    """A float32 model. Its feeds calibrate the static quantizers, and are what engines run."""

    path: Path
    feeds: Sequence[Feed]
    transformer: tuple[str, int, int] | None = None
    """The model type, head count and hidden size for the transformer optimizer, if not its own."""


class DoesNotApply(Exception):
    """The model has nothing that this conversion changes."""


@dataclass(frozen=True)
class Conversion:
    tool: Callable[[Subject, Path, Path], object]
    """Reads the first path, and writes the second."""
    rounds: bool = False
    """Whether the result rounds its activations, so that two right engines differ."""
    after: str | None = None
    """The conversion whose result the tool reads. Without one, it reads the source."""
    writes: tuple[str, ...] = ()
    """The result has one of these operators, or else the tool found nothing to do."""


def _to_float16(_: Subject, source: Path, target: Path, keep_io_types: bool) -> None:
    model = float16.convert_float_to_float16(onnx.load(source), keep_io_types=keep_io_types)
    onnx.save(model, target)


def _preprocess(_: Subject, source: Path, target: Path) -> None:
    try:
        quantization.quant_pre_process(source, target, auto_merge=True)
    except Exception:  # its symbolic shape inference gives up on many exports, with a bare one
        quantization.quant_pre_process(source, target, skip_symbolic_shape=True)


def _quantize_dynamic(_: Subject, source: Path, target: Path, **options: object) -> None:
    """Weights get 7 bits here and below, since ONNX Runtime's u8 × s8 sums saturate on AVX2."""
    untyped = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # ONNX cannot type fused operators
    quantization.quantize_dynamic(
        source, target, reduce_range=True, extra_options=untyped, **options
    )


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def _quantize_static(subject: Subject, source: Path, target: Path, **options: object) -> None:
    opset = next(x.version for x in onnx.load(source).opset_import if x.domain in ("", "ai.onnx"))
    options = {"per_channel": opset >= 13, "reduce_range": True} | options
    quantization.quantize_static(source, target, _Calibration(subject.feeds), **options)


def _quantize_blocks(_: Subject, source: Path, target: Path, **options: object) -> None:
    model = onnx.load(source)
    if options.keys() & {"op_types_to_quantize", "quant_format"}:
        model = onnx.version_converter.convert_version(model, 21)  # the tool would only stamp it
    quantizer = MatMulNBitsQuantizer(model, block_size=32, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def _quantize_bnb4(_: Subject, source: Path, target: Path, code: int) -> None:
    quantizer = MatMulBnb4Quantizer(onnx.load(source), code, block_size=64)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def _optimize(_: Subject, source: Path, target: Path, level: str, **more: object) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(target), 4
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"], **more)


def _optimize_transformer(subject: Subject, source: Path, target: Path) -> None:
    """The two steps of `optimize_model`, which itself imports PyTorch to read its version."""
    _optimize(subject, source, target, "ORT_ENABLE_BASIC", disabled_optimizers=["ConstantSharing"])
    fused = optimizer.optimize_by_fusion(onnx.load(target), *subject.transformer or ())
    fused.save_model_to_file(str(target))


def _static(**options: object) -> Conversion:
    return Conversion(partial(_quantize_static, **options), rounds=True, after="preprocessed")


def _blocks(**options: object) -> Conversion:
    writes = ("MatMulNBits", "GatherBlockQuantized", "DequantizeLinear")
    return Conversion(partial(_quantize_blocks, **options), False, "preprocessed", writes)


def _bnb4(code: int) -> Conversion:
    return Conversion(partial(_quantize_bnb4, code=code), False, "preprocessed", ("MatMulBnb4",))


_CONTRIB_QDQ = {"UseQDQContribOps": True}

CONVERSIONS = {
    "float16": Conversion(partial(_to_float16, keep_io_types=False), rounds=True),
    "float16_keep_io": Conversion(partial(_to_float16, keep_io_types=True), rounds=True),
    "preprocessed": Conversion(_preprocess),
    "dynamic": Conversion(
        partial(_quantize_dynamic, per_channel=True), rounds=True, after="preprocessed"
    ),
    "qdq_uint8": _static(activation_type=QuantType.QUInt8),
    "qdq_int8": _static(activation_type=QuantType.QInt8, per_channel=False),
    "qdq_uint16": _static(activation_type=QuantType.QUInt16, extra_options=_CONTRIB_QDQ),
    "qoperator": _static(activation_type=QuantType.QUInt8, quant_format=QuantFormat.QOperator),
    "nbits4": _blocks(),
    "nbits4_gather": _blocks(op_types_to_quantize=("MatMul", "Gather")),
    "nbits8_level4": _blocks(bits=8, is_symmetric=True, accuracy_level=4),
    "nbits4_qdq": _blocks(quant_format=QuantFormat.QDQ),
    "bnb4_nf4": _bnb4(MatMulBnb4Quantizer.NF4),
    "bnb4_fp4": _bnb4(MatMulBnb4Quantizer.FP4),
    "optimized_extended": Conversion(partial(_optimize, level="ORT_ENABLE_EXTENDED")),
    "optimized_all": Conversion(partial(_optimize, level="ORT_ENABLE_ALL")),
    "transformer": Conversion(_optimize_transformer),
    "transformer_float16": Conversion(
        partial(_to_float16, keep_io_types=True), rounds=True, after="transformer"
    ),
    "transformer_dynamic": Conversion(_quantize_dynamic, rounds=True, after="transformer"),
    "qdq_optimized": Conversion(
        partial(_optimize, level="ORT_ENABLE_ALL"), rounds=True, after="qdq_uint8"
    ),
}


def convert(subject: Subject, name: str, folder: Path) -> Path:
    """The converted model's file in the folder. One that is already there is kept."""
    conversion, path = CONVERSIONS[name], folder / f"{name}.onnx"
    if (nothing_to_do := path.with_suffix(".unchanged")).exists():
        raise DoesNotApply
    if path.exists():
        return path
    source = convert(subject, conversion.after, folder) if conversion.after else subject.path
    folder.mkdir(parents=True, exist_ok=True)
    conversion.tool(subject, source, unfinished := path.with_suffix(".part.onnx"))
    if conversion.writes and operators_of(unfinished).isdisjoint(conversion.writes):
        unfinished.unlink()
        nothing_to_do.touch()
        raise DoesNotApply
    return unfinished.replace(path)


def operators_of(path: Path) -> set[str]:
    return {node.op_type for node in onnx.load(path).graph.node}

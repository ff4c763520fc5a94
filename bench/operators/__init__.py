"""The wide benchmark: single operators beside ONNX Runtime, with the worst first."""

from bench.operators import (
    classical,
    control,
    maps,
    microsoft,
    moves,
    products,
    rows,
    selection,
    windows,
)

CASES = {
    module.__name__.rpartition(".")[2]: list(module.cases())
    for module in (maps, rows, windows, products, moves, selection, microsoft, classical, control)
}

NOT_TIMED = {
    "MemcpyFromHost MemcpyToHost": "They only occur between ONNX Runtime's providers.",
    "ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer": "Python converts their one dict.",
    "com.microsoft.SparseAttention": "It has no case yet.",
    "onnxjit.CausalConvWithState onnxjit.LinearAttention onnxjit.PagedAttention": (
        "Only Generator runs them."
    ),
}
"""The operators that have no case, and why."""

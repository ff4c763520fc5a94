"""The operators, one module for each family. Importing a module registers its lowerings."""

from onnxjit.compiler.frontend.ops import (  # noqa: F401
    activation,
    creation,
    elementwise,
    indexing,
    linear,
    normalization,
    reduction,
    resize,
    shape,
    windows,
)

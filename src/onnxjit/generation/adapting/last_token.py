"""Changes a language model so that only the last token gets logits.

That is one Gather at the end of the graph. The compiler's passes find the work that it saves.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxjit.storage.source import Change


def of_last_token(logits: str) -> str:
    """The name of the output that replaces this one."""
    return f"{logits} of the last token"


def last_token_only(logits: str) -> Change:
    name = of_last_token(logits)

    def edit(model: Any) -> None:
        from onnx import helper, numpy_helper

        for output in (x for x in model.graph.output if x.name == logits):
            output.name = name
            index = numpy_helper.from_array(np.array([-1]), f"{name}: its index")
            model.graph.initializer.append(index)
            model.graph.node.append(
                helper.make_node("Gather", [logits, index.name], [name], name, axis=-2)
            )

    return Change(name, edit=edit)

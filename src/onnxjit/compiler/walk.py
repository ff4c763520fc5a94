"""Walks acyclic graphs without recursion, since models can be thousands of nodes deep."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def postorder(roots: Iterable[T], operands: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything that `roots` reach, each once and after its operands."""
    order: list[T] = []
    seen: set[T] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(operands(root)))]
        while stack:
            for operand in stack[-1][1]:
                if operand not in seen:
                    seen.add(operand)
                    stack.append((operand, iter(operands(operand))))
                    break
            else:
                order.append(stack.pop()[0])
    return order

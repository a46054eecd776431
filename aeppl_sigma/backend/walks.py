"""Walks over graphs of any depth, and a way to take back what a failed attempt recorded."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from aesara.graph.basic import Apply, Variable
from aesara.tensor.elemwise import Elemwise
from aesara.tensor.random.type import RandomType

T = TypeVar("T", bound=Hashable)


def postorder(
    roots: Iterable[T], parents: Callable[[T], Iterable[T]], known: Container[T] = ()
) -> list[T]:
    """What `roots` reach without entering `known`, parents first except along cycles."""
    order: list[T] = []
    seen: set[T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, ready = stack.pop()
        if ready:
            order.append(item)
        elif item not in seen and item not in known:
            seen.add(item)
            stack.append((item, True))
            stack.extend((parent, False) for parent in reversed(list(parents(item))))
    return order


def is_rng(variable: Variable) -> bool:
    """Whether `variable` is the state of a random generator."""
    return isinstance(variable.type, RandomType)


def arguments(variable: Variable) -> list[Variable]:
    """The inputs of the node that makes `variable`, other than random generators."""
    return [v for v in variable.owner.inputs if not is_rng(v)] if variable.owner else []


def maker(variable: Variable) -> Any:
    """The Op that makes `variable`, or the scalar Op if that is elementwise. None for a leaf."""
    op = variable.owner.op if variable.owner else None
    return op.scalar_op if isinstance(op, Elemwise) else op


def age(variable: Variable) -> int:
    """A number that is larger for variables that were made later."""
    return int(variable.auto_name.rpartition("_")[2])


def twin(node: Apply, inputs: Sequence[Variable]) -> Apply:
    """A copy of `node` on other inputs that stand for the same values."""
    return Apply(node.op, inputs, [v.type.make_variable(v.name) for v in node.outputs])


def copy_node(node: Apply, changes: dict[Variable, Any]) -> None:
    """Add to `changes` the outputs of a `twin` of `node` on its changed inputs."""
    changes.update(zip(node.outputs, twin(node, [changes.get(x, x) for x in node.inputs]).outputs))


def substitute(nodes: Iterable[Apply], changes: dict[Variable, Any]) -> None:
    """Add to `changes` a copy of all that they reach among `nodes`, which come parents first."""
    for node in nodes:
        if any(x in changes for x in node.inputs):
            copy_node(node, changes)


def dependents(nodes: Iterable[Apply], variables: Iterable[Variable]) -> set[Variable]:
    """`variables`, and the outputs that depend on them among `nodes`, which come parents first."""
    found = set(variables)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def truncate(table: dict[Any, Any], length: int) -> None:
    """Remove what was added to `table` since it had this length."""
    while len(table) > length:
        table.popitem()


@contextmanager
def forgetting(*tables: dict[Any, Any], errors_only: bool = False) -> Iterator[None]:
    """Remove the entries that the block adds to `tables`: always, or if it raises."""
    lengths = [len(table) for table in tables]
    keep = False
    try:
        yield
        keep = errors_only
    finally:
        if not keep:
            for table, length in zip(tables, lengths):
                truncate(table, length)

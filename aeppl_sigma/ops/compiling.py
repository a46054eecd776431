"""Turn one of our graphs into a function, without Aesara's rewrites or linkers."""

from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.backend.evaluator import Evaluator
from aeppl_sigma.backend.native import compiling
from aeppl_sigma.backend.simplify import simplify
from aeppl_sigma.ops.fusion.rewrite import fuse

from aesara.graph.basic import Variable


def compile_graph(
    inputs: Sequence[Variable], outputs: Sequence[Variable], device: str = "cpu", wait: bool = True
) -> Callable[..., list[Any]]:
    """The function from the values of `inputs` to a list of the values of `outputs`."""
    with compiling(wait):
        return Evaluator(inputs, fuse(inputs, simplify(inputs, outputs)))

"""The variables in front of a chain, which are summed out before it and filtered with it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from aeppl_sigma.graph.tables import Block
from aeppl_sigma.inference.elimination.chains import ChainStep
from aeppl_sigma.inference.elimination.steps import Scope, Step


@dataclass(frozen=True)
class Start:
    """What comes before a chain's first step.

    Attributes
    ----------
    blocks
        Those whose messages reach the chain within its first window.
    blurs
        Whether such a message mixes factors of different steps.
    later
        The scopes that belong to the chain's steps.
    """

    chain: ChainStep
    blocks: frozenset[Block]
    blurs: bool
    later: frozenset[Scope]


def find_starts(steps: Sequence[Step]) -> list[Start]:
    """The start of each chain in a plan."""
    makers = {scope: step for step in steps for scope in step.outputs}

    def upstream(scopes: Iterable[Scope]) -> list[Scope]:
        found = dict.fromkeys(scopes)
        stack = list(found)
        while stack:
            maker = makers.get(stack.pop())
            new = [scope for scope in (maker.inputs if maker else ()) if scope not in found]
            found.update(dict.fromkeys(new))
            stack += new
        return list(found)

    starts = []
    for chain in (step for step in steps if isinstance(step, ChainStep)):
        messages = [window for window in chain.alignment.windows if window.scope in makers]
        reach = {w.scope: int(chain.alignment.locate(w.last)[1].max()) for w in messages}
        early = {scope: step for scope, step in reach.items() if step < chain.order}
        before = upstream(early)
        blocks = frozenset(b for scope in before if scope in makers for b in makers[scope].blocks)
        apart = {scope for scope in before if not set(scope.blocks) & set(chain.blocks)}
        later = frozenset(upstream(chain.inputs)) - apart
        starts.append(Start(chain, blocks, any(early.values()), later))
    return starts

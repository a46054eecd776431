"""The account of a solved lattice."""

from collections import defaultdict

from aeppl_sigma.inference.lattice.solution import Solution
from aeppl_sigma.inference.plan import Plan, Step

_WAYS = {
    "plate": "entry by entry",
    "chain": "forward and backward",
    "network": "by a junction tree",
}


def plan_of(solution: Solution) -> Plan:
    """One step for each way in which latents were summed out."""
    layout = solution.layout
    core = layout.core
    steps = [Step(tuple(site.name for site in c.sites), c.how, True) for c in core.conditionals]
    groups = defaultdict(list)
    for site, blocks in layout.blocks_of.items():
        if blocks:
            way, finite = _WAYS[layout.elimination.how[blocks[0]]], site in layout.states
            how = (
                f"states summed {way}"
                if finite
                else f"{blocks[0].size} particles each, summed {way}"
            )
            groups[how, finite].append(site.name)
    steps += [Step(tuple(names), *key) for key, names in groups.items()]
    if layout.shared:
        how = f"a lattice axis of {len(solution.log_weights)} joint particles"
        steps.append(Step(tuple(site.name for site in layout.shared), how, False))
    if core.predicted:
        names = tuple(site.name for site in core.predicted)
        steps.append(Step(names, "predicted on request, as no datum depends on them", True))
    rows = len(solution.log_weights) if layout.shared else 1
    return Plan(tuple(steps), layout.cells * rows, layout.bytes_per_row)

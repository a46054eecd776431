"""The account of how a posterior was computed."""

from dataclasses import dataclass

from aeppl_sigma.inference.memory import format_bytes


@dataclass(frozen=True)
class Step:
    """How some variables were summed out."""

    variables: tuple[str, ...]
    how: str
    exact: bool

    @property
    def label(self) -> str:
        """The first few names."""
        rest = len(self.variables) - 6
        return ", ".join(self.variables[:6]) + (f" and {rest} more" if rest > 0 else "")


@dataclass(frozen=True, repr=False)
class Plan:
    """What was exact, what was on a lattice, and the cost.

    Attributes
    ----------
    steps : tuple of Step
        One for each group of variables.
    cells : float
        The lattice cells that one pass visits.
    memory : float
        The estimated peak of one pass, in bytes.
    """

    steps: tuple[Step, ...]
    cells: float
    memory: float

    @property
    def cost(self) -> str:
        """`cells` and `memory` in words."""
        return f"{self.cells:.3g} cells a pass, about {format_bytes(self.memory)}"

    def _repr_html_(self) -> str:
        from aeppl_sigma.views.notebook import plan_html

        return plan_html(self)

    def __repr__(self) -> str:
        lines = [
            f"{step.label}: {'exact' if step.exact else 'approximate'}, {step.how}"
            for step in self.steps
        ]
        return "\n".join([*lines, f"cost: {self.cost}"])

"""The orders in which programs write the entries of a UAI table, and the marks of each program.

In the format, the last variable of a scope varies fastest. pgmpy's Markov networks keep to that.

========================  ===================================================================
File                      From the fastest variable to the slowest
========================  ===================================================================
pyAgrum, BAYES            The child, and then the parents as listed
pyAgrum, MARKOV           As in the comment ``# {2, 0, 1}`` after the table's number of entries
pgmpy, BAYES              The parents as listed, and then the child
========================  ===================================================================
"""

import re
from dataclasses import dataclass
from functools import cached_property

from aeppl_sigma.errors import FormatError

import numpy as np

LAYOUTS = ("uai", "pyagrum", "pgmpy")
_COMMENTED_LINE = re.compile(r"^[ \t]*(\d[\d \t]*)#(.*)", re.MULTILINE)
_LISTED_VARIABLES = re.compile(r"\s*\{[\d,\s]*\}\s*")
_ROUNDING = 0.06  # of the sum of a dozen probabilities with two decimals


def _errors_of_sums(tables: list[np.ndarray]) -> np.ndarray:
    """For each table, how far its rows are from summing to 1, or `_ROUNDING` if further."""
    return np.minimum([np.abs(x.sum(-1) - 1).max() for x in tables if x.ndim], _ROUNDING)


@dataclass
class Tables:
    """The tables of a file in the format's order, with its name and its text, comments included."""

    name: str
    text: str
    bayes: bool
    sizes: list[int]
    scopes: list[list[int]]
    standard: list[np.ndarray]

    def read(self, layout: str | None) -> list[np.ndarray]:
        """The tables in `layout`, with their axes in the order of their scopes."""
        if layout is None:
            for writer, has_marks in ("pyagrum", self._by_pyagrum), ("pgmpy", self._by_pgmpy):
                if has_marks() and not all(map(np.array_equal, self.read(writer), self.standard)):
                    raise FormatError(
                        f"{self.name}: This looks like a file from {writer}, which orders its "
                        f"tables against the UAI format. Say how to read it: `layout={writer!r}`, "
                        "or `layout='uai'` if the last variable of each table varies fastest."
                    )
        if layout == "pyagrum" and not self.bayes:
            if self._orders_in_comments is None:
                raise FormatError(
                    f"{self.name}: `layout='pyagrum'` needs the comment `# {{...}}` in which "
                    "pyAgrum gives the order of each MARKOV table. Keep the file's comments."
                )
            return self._reordered(self._orders_in_comments)
        if layout == "pyagrum":
            return self._reordered([scope[-1:] + scope[:-1] for scope in self.scopes])
        return self._reordered(self.scopes) if layout == "pgmpy" and self.bayes else self.standard

    def _reordered(self, orders: list[list[int]]) -> list[np.ndarray]:
        """The tables, if each of `orders` lists the variables of one from the fastest on."""
        return [
            table.ravel()
            .reshape([self.sizes[v] for v in order], order="F")
            .transpose([order.index(v) for v in scope])
            for table, scope, order in zip(self.standard, self.scopes, orders)
        ]

    @cached_property
    def _commented_lines(self) -> list[tuple[str, str]]:
        return _COMMENTED_LINE.findall(self.text) if "#" in self.text else []

    @cached_property
    def _orders_in_comments(self) -> list[list[int]] | None:
        lists = [text for _, text in self._commented_lines if _LISTED_VARIABLES.fullmatch(text)]
        orders = [list(map(int, re.findall(r"\d{1,18}", text))) for text in lists]
        return orders if [*map(sorted, orders)] == [*map(sorted, self.scopes)] else None

    def _by_pyagrum(self) -> bool:
        """pyAgrum names the child in a comment after each scope, or lists a table's variables."""
        if not self.bayes:
            return bool(self._commented_lines) and self._orders_in_comments is not None
        commented = [numbers.split() for numbers, _ in self._commented_lines]
        return commented == [list(map(str, [len(scope), *scope])) for scope in self.scopes]

    def _by_pgmpy(self) -> bool:
        """Whether the rows sum to 1 better in pgmpy's order, or as well in a text of its form."""
        if not self.bayes:
            return False
        errors = _errors_of_sums(self.read("pgmpy"))
        if abs(excess := (_errors_of_sums(self.standard) - errors).sum()) > 1e-9:
            return excess > 0
        # It sorts variables by their size as text, and puts each table on one line.
        lines, count = self.text.strip().split("\n"), len(self.scopes)
        return (
            bool((errors < _ROUNDING).all())
            and self.sizes == sorted(self.sizes, key=str)
            and len(lines) == 5 + 3 * count
            and not lines[4 + count].strip()
        )

"""How much memory a plan or a result may take."""

from aeppl_sigma.backend.resources import memory_limit
from aeppl_sigma.errors import TooLarge

_MOST_KEPT = 6e7
"""No engine keeps more coordinates of its draws."""


def format_bytes(size: float) -> str:
    """A number of bytes in a readable unit."""
    size = min(size, 1e300)
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def require_room(
    what: str, cells: float, memory: float | None = None, remedy: str = "Ask for fewer at a time"
) -> None:
    """Raise `TooLarge` unless a result of so many numbers fits."""
    if (memory or cells > 1 << 21) and 8 * cells > (limit := memory_limit(int(memory or 0))):
        advice = ", or raise `memory=`" if memory else ""
        raise TooLarge(
            f"{what} would take about {format_bytes(8 * cells)}, and the limit is "
            f"{format_bytes(limit)}. {remedy}{advice}."
        )


def require_room_for_fit(what: str, cells: float, memory: float | None) -> None:
    """Raise `TooLarge` unless a fit that holds so many numbers fits."""
    require_room(what, cells, memory, "Use fewer latents")


def require_room_for_rows(dimension: int, tolerance: float, memory: float | None) -> None:
    """Raise `TooLarge` unless the joint draws that meet `tolerance` fit, with their copies."""
    kept = min(2.5 * dimension / tolerance**2, _MOST_KEPT)
    require_room_for_fit("The draws of the latents", 4 * kept, memory)


def require_room_for_draws(count: int, entries: int) -> None:
    """Raise `TooLarge` unless `count` draws of so many numbers each can be made."""
    # Drawing holds noise and a working copy beside the result, and a few indices for each draw.
    require_room(f"{count} draws", count * (3 * entries + 4))

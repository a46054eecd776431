"""Two caches for what is dear to build. Both are pickled empty."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from aeppl_sigma.backend.building import building

T = TypeVar("T")


class Memo(dict):
    """Keeps everything that it has built, by key."""

    def __call__(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self:
            with building():
                self[key] = build()
        return self[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()


class Recent(Generic[T]):
    """Keeps the last `size` things that it has built, for inputs that make no key."""

    def __init__(self, size: int) -> None:
        self._items: deque[T] = deque(maxlen=size)

    def __call__(self, fits: Callable[[T], Any], build: Callable[[], T]) -> T:
        for item in tuple(self._items):
            if fits(item):
                return item
        with building():
            item = build()
        self._items.appendleft(item)
        return item

    def __iter__(self) -> Iterator[T]:
        return iter(tuple(self._items))

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._items.maxlen,)

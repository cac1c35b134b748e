"""Overlaps the production of an iterator's items with their consumption."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch_items[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, none of which may be None, while a thread computes the next. An exception keeps its position."""

    def get_next_item() -> T | None:
        return next(items, None)

    with ThreadPoolExecutor(1) as executor:
        next_item = executor.submit(get_next_item)
        while (item := next_item.result()) is not None:
            next_item = executor.submit(get_next_item)
            yield item

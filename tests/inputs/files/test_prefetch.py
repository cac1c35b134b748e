import pytest

from worker.inputs.files.prefetch import prefetch_items


def test_exception_follows_the_items_before_it():
    items = prefetch_items(6 // divisor for divisor in (7, 3, 0))
    assert [next(items), next(items)] == [0, 2]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_reads_only_one_item_ahead():
    source = iter(range(10))
    items = prefetch_items(source)
    assert next(items) == 0
    items.close()
    assert next(source) == 2

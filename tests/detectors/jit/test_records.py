from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from detectors.jit.decorators import kernel
from detectors.jit.records import build_table, get_record, pack_record


class Inner(NamedTuple):
    flags: np.ndarray
    count: int


class Outer(NamedTuple):
    inner: Inner
    matrix: np.ndarray
    scale: float


RECORDS = st.builds(
    Outer,
    st.builds(Inner, arrays(np.bool_, st.integers(0, 17)), st.integers(-(2**62), 2**62)),
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2, min_side=0)),
    st.floats(),
)


@kernel
def copy_fields(table, index):
    record = get_record(table, index)
    return record.inner.flags.copy(), record.inner.count, record.matrix.copy(), record.scale


@given(st.lists(RECORDS, min_size=1, max_size=4))
def test_kernel_reads_each_record_as_it_was_packed(records):
    table = build_table(list(map(pack_record, records)))
    for index, record in enumerate(records):
        np.testing.assert_equal(copy_fields(table, index), (*record.inner, record.matrix, record.scale))


def test_records_with_different_field_types_are_rejected():
    with pytest.raises(TypeError, match="one layout"):
        build_table([pack_record(Inner(np.zeros(1), 1)), pack_record(Inner(np.zeros(1), 1.0))])

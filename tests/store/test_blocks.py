from compression import zstd

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.lib.recfunctions import drop_fields

from tests.support.records import make_chunks, make_scores
from worker.errors import InvalidInputError
from worker.monitoring.backtesting.simulation import SENSORS, simulate_pump
from worker.store import blocks


@pytest.fixture
def block():
    [(chunk, records)] = blocks.join_chunks(make_chunks(make_scores(simulate_pump("pump", 3))))
    return blocks.compress_block(chunk.sensors, records, blocks.create_compressor())


def test_decompress_blocks_rejects_every_truncation(block):
    for length in range(len(block["records"])):
        with pytest.raises(InvalidInputError, match="corrupt"):
            blocks.decompress_blocks([(block["sensors"], block["records"][:length])])


def test_decompress_blocks_verifies_the_checksum(block):
    corrupt_records = bytearray(block["records"])
    corrupt_records[-10] ^= 1
    with pytest.raises(InvalidInputError, match="checksum"):
        blocks.decompress_blocks([(block["sensors"], bytes(corrupt_records))])


def test_format_1_block_merges_with_a_current_block():
    scores = replace(make_scores(simulate_pump("pump", 3)), sensors=SENSORS, alarm=np.ones(3, np.bool_))
    [(chunk, records)] = blocks.join_chunks(make_chunks(scores))
    block = blocks.compress_block(chunk.sensors, records[2:], blocks.create_compressor())
    old_payload = b"\x01" + zstd.compress(drop_fields(records[:2], "alarm").tobytes())
    runs = blocks.decompress_blocks([(block["sensors"], old_payload), (block["sensors"], block["records"])])
    stored = blocks.merge_runs("pump", runs)
    assert stored.results["alarm"].tolist() == [False, False, True]
    assert stored.readings.values.tolist() == scores.readings.values.tolist()

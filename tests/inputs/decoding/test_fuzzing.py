"""Fuzzing of the decoder with mutated messages among valid ones. Set FUZZ_ROUNDS for a longer run."""

import os
from random import Random

import pytest

from tests.support.layouts import LAYOUTS, build_messages, collect_samples, create_decoder
from tests.support.message_mutation import mutate_message
from tests.support.reference_decoder import decode_reference
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.readings import Readings

ROUND_COUNT = int(os.environ.get("FUZZ_ROUNDS", "12"))
BATCH_SIZE = 20
PUMPS = [simulate_pump(f"line.pump-{seed}", 10, seed) for seed in (1, 2)]
FLEET = [Readings(pump.asset, pump.sensors[:2], pump.times, pump.values[:, :2]) for pump in PUMPS]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mutated_message_is_rejected_or_matches_reference_independently_of_batch(layout):
    encode, source = LAYOUTS[layout]
    valid_messages = build_messages(encode, *FLEET)[:BATCH_SIZE]
    random = Random(layout)
    batch_decoder = create_decoder(source)
    single_decoder = create_decoder(source)
    for _ in range(ROUND_COUNT):
        if random.random() < 0.3:
            batch_decoder = create_decoder(source)
        for _ in range(2):
            batch_decoder.decode_messages("sensors", valid_messages)  # specializes its parser
        mutated_indices = random.sample(range(BATCH_SIZE), random.choice([1, 1, 2, 8]))
        mutated = {index: mutate_message(valid_messages[index], random) for index in mutated_indices}
        batch = [mutated.get(index, message) for index, message in enumerate(valid_messages)]
        failure_context = [(message.key(), message.value()) for message in mutated.values()]

        decoded = batch_decoder.decode_messages("sensors", batch)

        rejected = dict(decoded.rejected)
        expected_rejected = {
            index: reason
            for index, message in mutated.items()
            for _, reason in single_decoder.decode_messages("sensors", [message]).rejected
        }
        assert rejected == expected_rejected, failure_context
        accepted = [message for index, message in enumerate(batch) if index not in rejected]
        assert collect_samples(decoded) == decode_reference(source.resolve_mapping(), accepted), failure_context

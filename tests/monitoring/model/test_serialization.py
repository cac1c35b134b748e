import numpy as np
import pytest

from tests.support.synthetic_asset import generate_noise, run_scoring, train_on_values
from worker.errors import InvalidInputError
from worker.monitoring.model.serialization import deserialize_model, serialize_model


@pytest.fixture(scope="module")
def model():
    return train_on_values(generate_noise(500, seed=0), context=("s05",))


def test_deserialized_model_gives_same_alerts(model):
    values = generate_noise(100, seed=7)
    values[50:, 0] += 9
    restored_model = deserialize_model(*serialize_model(model))
    assert run_scoring(restored_model, values).alerts == run_scoring(model, values).alerts != []


@pytest.mark.parametrize(
    ("metadata_changes", "removed_byte_count", "message"),
    [
        ({"format": 99}, 0, "newer"),
        ({}, 8, "corrupt"),
        ({"sensors": ["a"]}, 0, "corrupt"),
        ({"step": 0}, 0, "corrupt"),
        ({"training": {"k": 1}}, 0, "corrupt"),
    ],
)
def test_newer_or_corrupt_model_is_rejected(model, metadata_changes, removed_byte_count, message):
    metadata, content = serialize_model(model)
    with pytest.raises(InvalidInputError, match=f"model 7 .*{message}"):
        deserialize_model(metadata | metadata_changes, content[removed_byte_count:], 7)


def test_each_parameter_array_is_validated_by_name(model):
    for record, sizes in (
        (model.sensor_statistics, (6,)),
        (model.projection, (5, 1)),
        (model.score_parameters, (5,)),
    ):
        for name, array in record._asdict().items():
            for invalid_array in (array[1:], array.astype(np.float32)):
                with pytest.raises(ValueError, match=rf"\.{name} must have"):
                    record._replace(**{name: invalid_array}).validate(*sizes)

import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import select_rows
from worker.errors import InvalidInputError
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model.serialization import serialize_model
from worker.monitoring.training.trainer import adapt_model, train_model
from worker.store import model_arrays, models, tables

MAX_FLEET_MODEL_BYTES = 25_000  # with the database's overhead, 1,000 take under 30 MB


@pytest.fixture(scope="module")
def fleet_models():
    first_model = train_model(simulate_pump("pump-0", 1500), TrainingConfig())
    return [first_model, adapt_model(first_model, simulate_pump("pump-1", 5000, seed=1))]


@pytest.fixture
def engine(engine, fleet_models):
    for index, model in enumerate(fleet_models):
        models.save_model(engine, f"pump-{index}", model)
    return engine


@given(st.lists(st.floats() | st.sampled_from([0.1, 24.3]), min_size=1))
def test_compression_round_trips(values):
    content = np.array(values).tobytes()
    assert model_arrays.decompress_arrays(model_arrays.compress_arrays(content)) == content


def test_fleet_shares_its_reference_in_the_database_and_in_memory(engine, fleet_models):
    assert len(select_rows(engine, tables.model_references)) == 1
    [row] = select_rows(engine, tables.models, asset="pump-1")
    assert len(row.arrays) + len(str(row.meta)) < MAX_FLEET_MODEL_BYTES
    loaded_models = [models.load_model(engine, f"pump-{index}", 1) for index in range(2)]
    assert loaded_models[0].reference is loaded_models[1].reference
    assert list(map(serialize_model, loaded_models)) == list(map(serialize_model, fleet_models))


@pytest.mark.parametrize("arrays", [b"", b"\x08junk", model_arrays.compress_arrays(bytes(64))])
def test_corrupt_reference_is_refused(engine, arrays):
    with engine.begin() as connection:
        connection.execute(tables.model_references.update().values(arrays=arrays))
    gc.collect()  # a model of an earlier test would provide the reference
    with pytest.raises(InvalidInputError, match="pump-1: the reference of model 1 is corrupt"):
        models.load_model(engine, "pump-1", 1)

from tests.support.scorer_harness import train_pump_model
from worker.settings import Settings
from worker.store import models
from worker.stream.scorer.warm_up import ROW_COUNT, warm_up_kernels


def test_rows_are_scored_once_a_model_exists_and_samples_if_a_source_has_them(sqlite_engine):
    assert warm_up_kernels(Settings(), sqlite_engine) == 0
    models.save_model(sqlite_engine, "pump", train_pump_model())
    assert warm_up_kernels(Settings(), sqlite_engine) == ROW_COUNT
    tag_settings = Settings(inputs={"sources": [{"topic": "tags", "layout": "tag"}]})
    assert warm_up_kernels(tag_settings, sqlite_engine) > ROW_COUNT

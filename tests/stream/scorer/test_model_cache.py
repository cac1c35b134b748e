from unittest.mock import patch

import pytest

from tests.support.scorer_harness import train_pump_model
from worker.errors import TransientError
from worker.store import models
from worker.stream.scorer import model_cache
from worker.stream.scorer.model_cache import ModelCache, ModelRequest


@pytest.fixture
def cache(sqlite_engine):
    for asset in ("a", "b", "c"):
        models.save_model(sqlite_engine, asset, train_pump_model())
    return ModelCache(sqlite_engine, capacity=2, scorer_names=["scorer", "by-asset"])


def test_asset_is_resolved_once_its_model_is_loaded_or_known_to_be_absent(cache):
    assert not cache.snapshot.is_resolved("untrained")
    cache.extend_request("scorer", ["a"])
    cache.refresh()
    assert [cache.snapshot.is_resolved(asset) for asset in ("a", "b", "untrained")] == [True, False, True]
    assert [cache.snapshot.has_model(asset) for asset in ("a", "b", "untrained")] == [True, True, False]


def test_new_version_is_published_in_a_new_snapshot_and_leaves_the_old_one_unchanged(cache, sqlite_engine):
    cache.extend_request("scorer", ["a"])
    cache.refresh()
    old_snapshot = cache.snapshot
    cache.refresh()
    assert cache.snapshot.generation == old_snapshot.generation

    models.save_model(sqlite_engine, "a", train_pump_model())
    models.promote_model(sqlite_engine, "a", 2, "operator")
    cache.refresh()
    assert (old_snapshot.models["a"].version, cache.snapshot.models["a"].version) == (1, 2)
    assert cache.snapshot.generation > old_snapshot.generation


def test_model_is_evicted_when_no_scorer_requests_it(cache):
    cache.extend_request("scorer", ["a", "b"])
    cache.extend_request("by-asset", ["b"])
    cache.refresh()
    cache.set_request("scorer", ModelRequest())
    cache.refresh()
    assert set(cache.snapshot.models) == {"b"}


def test_models_are_preloaded_up_to_capacity_only_if_every_scorer_holds_all_partitions(cache):
    cache.set_request("scorer", ModelRequest(holds_all_partitions=True))
    cache.refresh()
    assert not cache.snapshot.models

    cache.set_request("by-asset", ModelRequest(holds_all_partitions=True))
    cache.refresh()
    assert len(cache.snapshot.models) == 2


def test_refresh_loads_requested_models_first_and_reports_that_more_remain(cache, monkeypatch):
    monkeypatch.setattr(model_cache, "MAX_LOADS_PER_REFRESH", 1)
    cache.set_request("scorer", ModelRequest(frozenset({"c"}), holds_all_partitions=True))
    cache.set_request("by-asset", ModelRequest(holds_all_partitions=True))
    assert cache.refresh()
    assert set(cache.snapshot.models) == {"c"}


def test_model_that_cannot_be_loaded_is_resolved_and_not_retried(cache):
    cache.extend_request("scorer", ["a"])
    with patch.object(models, "load_scoring_models", return_value={"a": None}) as load_model:
        cache.refresh()
        cache.refresh()
    assert load_model.call_count == 1
    assert cache.snapshot.is_resolved("a")


def test_database_error_keeps_the_loaded_models(cache):
    cache.extend_request("scorer", ["a"])
    cache.refresh()
    cache.extend_request("scorer", ["b"])
    with patch.object(models, "load_scoring_models", side_effect=TransientError), pytest.raises(TransientError):
        cache.refresh()
    assert set(cache.snapshot.models) == {"a"}

    cache.refresh()
    assert set(cache.snapshot.models) == {"a", "b"}

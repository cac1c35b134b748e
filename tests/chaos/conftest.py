import os

import pytest

from deploy.services import PostgresServer
from tests.chaos.workload import Workload
from tests.chaos.workload_deployment import WorkloadDeployment, run_baseline
from tests.support.databases import create_postgres_database

WORKLOAD = Workload(asset_count=6, segment_count=3)


@pytest.fixture(scope="session")
def baseline_outputs(brokers, tmp_path_factory):
    """The outputs of one worker that processes WORKLOAD without failures."""
    directory = tmp_path_factory.mktemp("baseline")
    with (
        create_postgres_database(os.environ["PLANTWATCH_DB"]) as database_url,
        WorkloadDeployment(brokers, directory, database_url, WORKLOAD) as deployment,
    ):
        return run_baseline(deployment)


@pytest.fixture
def system(brokers, tmp_path, postgres_url):
    """The system under test: a new deployment for WORKLOAD on PostgreSQL, with no worker started."""
    with WorkloadDeployment(brokers, tmp_path, postgres_url, WORKLOAD) as deployment:
        yield deployment


@pytest.fixture
def private_postgres(brokers):
    """A PostgreSQL server that the test may stop."""
    with PostgresServer() as server:
        yield server

import re
from pathlib import Path

import sqlalchemy as sql

from tests.support.local_worker import LocalWorker
from worker.monitoring.backtesting.simulation import inject_fault
from worker.store import tables

SQL_PAGE = (Path(__file__).parents[2] / "docs/sql.md").read_text()


def test_page_documents_every_table_and_every_public_column():
    sections = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^##)", SQL_PAGE, re.MULTILINE | re.DOTALL))
    for name, table in tables.metadata.tables.items():
        if name in sections:
            cells = " ".join(re.findall(r"^\| (`.*?) \|", sections[name], re.MULTILINE))
            assert set(re.findall(r"`(\w+)`", cells)) == set(table.c.keys())
        else:
            assert f"| `{name}` |" in SQL_PAGE


def test_every_example_query_returns_rows(database_url):
    worker = LocalWorker(database_url)
    worker.train_model(1000)
    worker.train_model(1000)
    late_readings = inject_fault(worker.generate_readings(100), "flow", 0, 100, 30)
    [episode] = worker.process_readings(worker.generate_fault(100, "flow", -20))
    worker.process_readings(late_readings)
    worker.apply_command("labelled", episode=episode, label="fault")
    queries = re.findall(r"```sql\n(.*?)```", SQL_PAGE, re.DOTALL)
    with worker.engine.connect() as connection:
        assert [bool(connection.execute(sql.text(query)).all()) for query in queries] == [True] * 7
    worker.engine.dispose()

"""PostgreSQL servers with other defaults, and clients that freeze."""

import socket
import struct

import pytest
import sqlalchemy as sql

from tests.support.databases import create_postgres_database
from tests.support.local_worker import LocalWorker
from tests.support.records import make_alert, make_command, write_records
from worker.errors import TransientError
from worker.monitoring.overrides import build_action_alert
from worker.store import actions, database, episodes, models, postgres, recording

OFFSETS = {("records", 0): (None, 1)}


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII", "EUC_JP", "UTF8"])
def test_any_text_and_time_round_trip_under_other_encodings_and_locales(postgres_url, encoding, caplog):
    name = "Kühler 温度 😀 \x1a000041…"
    with create_postgres_database(postgres_url, f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0") as url:
        options = "-c DateStyle=German -c TimeZone=Europe/Berlin -c extra_float_digits=-5"
        worker = LocalWorker(sql.make_url(url).update_query_dict({"options": options}).render_as_string(False))
        alert = make_alert(asset=name, summary=name, assets=(name,), score=1 / 3)
        write_records(worker.engine, alerts=[alert, build_action_alert(make_command("shadowed", name, note=name))])
        assert episodes.find_episode(worker.engine, alert.id) == alert
        assert actions.load_overrides(worker.engine).get_asset_overrides(name).shadow

        worker.train_model(300, name)
        worker.process_readings(worker.generate_readings(50, name))
        assert models.load_model_in_use(worker.engine, name).version == 1
        assert [row.asset for row in worker.select_rows("audits")] == [name]
        assert [record.message for record in caplog.records if record.name.startswith("psycopg")] == []
        worker.engine.dispose()


def test_session_frozen_in_mid_statement_is_terminated_by_the_writer_that_it_blocks(postgres_url, monkeypatch):
    monkeypatch.setattr(postgres, "LOCK_TIMEOUT_SECONDS", 0.3)
    engine = database.connect(postgres_url)
    batch = recording.prepare_batch([], [make_alert()])
    with engine.connect() as frozen_connection, engine.connect() as reader:
        reader.exec_driver_sql("SELECT * FROM recorder_offsets")
        frozen_connection.exec_driver_sql("INSERT INTO recorder_offsets VALUES ('recorder', 'records', 0, 5)")
        # A Parse message without its Bind and Sync leaves the session active, so no idle timeout applies.
        payload = b"\0SELECT 1\0\0\0"
        with socket.socket(fileno=socket.dup(frozen_connection.connection.driver_connection.fileno())) as frozen_socket:
            frozen_socket.sendall(b"P" + struct.pack("!i", len(payload) + 4) + payload)

        with pytest.raises(TransientError, match="1 frozen"):
            recording.write_batch(engine, batch, "recorder", OFFSETS)
        assert recording.write_batch(engine, batch, "recorder", OFFSETS)
        assert reader.exec_driver_sql("SELECT position FROM recorder_offsets").scalar() == 1
        frozen_connection.invalidate()
    engine.dispose()

from tests.support.records import make_alert, write_records
from worker.store import database, outbox
from worker.stream.leader.outbox_reader import OutboxReader


def test_cursor_that_a_restored_database_lacks_resumes_after_the_recorded_episodes(engine):
    with database.begin_transaction(engine) as connection:
        outbox.enqueue_alerts(connection, [make_alert(id="old"), make_alert(id="new")])
    write_records(engine, alerts=[make_alert(id="old")])
    reader = OutboxReader(engine)

    def read_alert_ids(cursor):
        reader.seek(cursor)
        reader.refresh()
        return [alert.id for _, alert in reader.get_rows(cursor)]

    for cursor in ((1, "old"), (2, "from the lost database"), (90, "beyond the last row")):
        assert read_alert_ids(cursor) == ["new"]
    assert read_alert_ids((2, "new")) == []

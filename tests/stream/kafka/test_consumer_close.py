"""Closing a consumer during a rebalance can deadlock with the GIL held, so the test runs in a child process."""

import faulthandler
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

from worker.settings import load_settings
from worker.stream.kafka.consumer import join_group

GROUP_COUNT = 8
CLOSES_PER_GROUP = 4


def close_with_queued_rebalances(settings, topic):
    def close_repeatedly(group):
        for _ in range(CLOSES_PER_GROUP):
            consumer = join_group(settings, f"group-{group}", [topic], "one")
            time.sleep(0.2)  # The assignment is now queued, and close() adds the revocation.
            consumer.close()

    faulthandler.dump_traceback_later(60, exit=True)
    with ThreadPoolExecutor(GROUP_COUNT) as executor:
        list(executor.map(close_repeatedly, range(GROUP_COUNT)))


def test_close_returns_with_rebalance_callbacks_queued(deployment):
    deployment.create_topic()
    arguments = (load_settings(**deployment.settings), deployment.sensor_topic)
    child = multiprocessing.get_context("spawn").Process(target=close_with_queued_rebalances, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0

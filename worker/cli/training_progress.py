"""The progress bar of `plantwatch train`."""

import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from worker.cli.progress import print_event
from worker.services import events


class TrainingProgress(Progress):
    """A bar with the elapsed time, if stderr is a terminal. It counts several assets, and pulses for one."""

    def __init__(self) -> None:
        super().__init__(
            "Training",
            BarColumn(),
            TaskProgressColumn("{task.completed:,} of {task.total:,}"),
            TimeElapsedColumn(),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # redirected output must not move to stderr
            disable=not sys.stderr.isatty(),
        )
        self._task_id = self.add_task("", total=None)

    def handle_event(self, event: events.ProgressEvent) -> None:
        if isinstance(event, events.AssetsSelected) and event.asset_count > 1:
            self.update(self._task_id, total=event.asset_count)
        print_event(event)

    def count_asset(self) -> None:
        self.advance(self._task_id)

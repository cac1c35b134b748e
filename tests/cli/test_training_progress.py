import pytest
from rich.console import Console

from worker.cli.training_progress import TrainingProgress
from worker.services.events import AssetsSelected


@pytest.mark.parametrize(("asset_count", "expected_words"), [(1, []), (1200, ["1", "of", "1,200"])])
def test_bar_counts_assets_if_there_are_several(asset_count, expected_words):
    progress = TrainingProgress()
    progress.handle_event(AssetsSelected(asset_count))
    progress.count_asset()
    console = Console(width=100)
    with console.capture() as capture:
        console.print(progress.get_renderable())
    title, *words, _elapsed_time = (word for word in capture.get().split() if word.isascii())
    assert (title, words) == ("Training", expected_words)

import json

import pytest

from worker.cli.output_directory import stage_outputs
from worker.errors import InvalidInputError

PAGE = "<!doctype html>\n<title>Backtest · plantwatch</title>"


def write_run(output_directory, page_paths):
    with stage_outputs(output_directory, ("summary.json", "report.html")) as staging_directory:
        summary = {"readings": 1, "scored": 1, "assets": [{"report": path} for path in page_paths]}
        (staging_directory / "summary.json").write_text(json.dumps(summary))
        for path in page_paths:
            (staging_directory / path).parent.mkdir(exist_ok=True)
            (staging_directory / path).write_text(PAGE, "utf-8")


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def test_second_run_deletes_the_pages_of_the_first_and_nothing_else(tmp_path):
    write_run(tmp_path, ["assets/1-a.html", "assets/2-b.html", "assets/3-c.html"])
    (tmp_path / "assets/1-a-copy.html").write_text(PAGE, "utf-8")
    (tmp_path / "assets/3-c.html").write_text("my own notes")
    write_run(tmp_path, ["report.html"])
    assert list_files(tmp_path) == ["assets/1-a-copy.html", "assets/3-c.html", "report.html", "summary.json"]


@pytest.mark.parametrize("path", ["report.html", "summary.json", "assets/1-a.html", "assets"])
def test_file_of_another_origin_is_not_replaced(tmp_path, path):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text("my own notes")
    with pytest.raises(InvalidInputError, match="give another --out"):
        write_run(tmp_path, ["assets/1-a.html"])
    assert list_files(tmp_path) == [path]
    assert (tmp_path / path).read_text() == "my own notes"

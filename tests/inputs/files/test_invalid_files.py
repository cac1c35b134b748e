"""A corrupt or oversized file is either read as it is, or rejected with a one-line error."""

import gzip
import io
import os
import random

import numpy as np
import pytest
import xlsxwriter

from tests.support.export_variants import EXPORT_VARIANTS
from tests.support.exports import (
    CLEAN_CSV,
    HEADER,
    LONG_HEADER,
    SENSORS,
    TIMES,
    VALUES,
    assert_reference_readings,
    build_csv_with_column,
    build_long_rows,
    build_rows,
    format_csv,
    format_decimal_comma,
)
from worker.errors import InvalidInputError
from worker.inputs.config import InputConfig, LimitsConfig
from worker.inputs.files.reader import read_export

FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
FRAGMENTS = [b",", b";", b"\t", b'"', b"\n", b"\r", b"\0", b"\xff", b"-", b".", b":", b" ", b"e", b"9" * 30, b"{", b"%"]


def corrupt_bytes(content, rng):
    for _ in range(rng.choice([1, 1, 3, 20])):
        index = rng.randrange(min(len(content), rng.choice([150, 10**6])) + 1)
        fragment = rng.choice([b"", rng.choice(FRAGMENTS), rng.randbytes(2), content[index // 2 :][:30]])
        content = content[:index] + fragment + content[index + rng.choice([0, 0, 1, 1, 1, 5, 40, 10**6]) :]
    return content


def test_random_corruption_raises_only_invalid_input_error(read_content):
    # Corrupt Parquet can abort the process inside Polars.
    variants = [content for name, content in EXPORT_VARIANTS.items() if "Parquet" not in name]
    for seed in range(FUZZ_ROUNDS):
        rng = random.Random(seed)
        content = rng.choice(variants)
        try:
            export = read_content(corrupt_bytes(content.encode() if isinstance(content, str) else content, rng))
        except InvalidInputError as error:
            assert str(error).isprintable() and len(str(error)) < 1500, seed
            continue
        for readings in export.read_all():
            assert len(readings) and not np.isinf(readings.values).any(), seed


def test_corruption_of_one_row_preserves_other_rows(read_content):
    lines = CLEAN_CSV.encode().splitlines()
    for seed in range(FUZZ_ROUNDS):
        rng = random.Random(seed)
        row = rng.choice([0, 79, rng.randrange(80)])
        try:
            export = read_content(
                b"\n".join([*lines[: row + 1], corrupt_bytes(lines[row + 1], rng), *lines[row + 2 :]])
            )
        except InvalidInputError:
            continue
        (readings,) = export.read_all()
        assert len(readings.sensors) == len(SENSORS), seed
        actual_rows = set(zip(readings.times.tolist(), map(tuple, readings.values.tolist()), strict=True))
        assert all((TIMES[index], tuple(VALUES[index])) in actual_rows for index in range(80) if index != row), seed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("time,flow\n", "no rows of data"),
        ("time,note\n2026-03-13,fine\n2026-03-14,well\n", "'note' is text"),
        (gzip.compress(CLEAN_CSV.encode())[:-30], "corrupt or truncated"),
        (EXPORT_VARIANTS["Parquet"][:-30], "corrupt or truncated"),
        (EXPORT_VARIANTS["xlsx"][:-30], "not a readable workbook"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not CSV"),
        ('[{"time": 1800000000, "a": 1}]', "line 1 is not one JSON object"),
        ('{"a": ' + "[" * 100_000, "line 1 is not one JSON object"),
        (
            format_csv([HEADER]) + "\n".join(map(",".join, build_rows(format_number=format_decimal_comma))),
            "more cells than the 4 columns",
        ),
        (
            CLEAN_CSV + format_csv([["time", "speed", "flow", "température"]]),
            "row 82 starts a table with 'speed' instead",
        ),
        ("a,b\n1.5,2.5\nb,a\n2.5,1.5\n", "row 3 starts a table with 'b' instead"),
        (
            build_csv_with_column("note", lambda row: "Q" * (row in (5, 9))).replace("Q", '"'),
            "row 7 .* encloses the following rows",
        ),
        (format_csv([HEADER, *build_rows()], " "), "must be separated by"),
        (
            format_csv([HEADER, *build_rows(lambda time: (int(time.timestamp()) + 40_000_000_000) * 10**7)]),
            "not a Unix timestamp",
        ),
        ("flow\n" + "1" * 2_000_000, "longer than the limit"),
        ("a," * 5001 + "\n" + "1," * 5001, "more than the limit of 5,000"),
        (",".join(f"s{index}" for index in range(900)) + "\n" + "1," * 899 + "1\n" * 200_000, "far fewer cells"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_unreadable_file_error_names_path_and_cause(read_content, content, cause):
    with pytest.raises(InvalidInputError, match=rf"pump\.csv.*{cause}"):
        read_content(content)


def test_truncated_last_number_is_missing(read_content):
    values = VALUES.copy()
    values[-1, 1:] = np.nan
    assert_reference_readings(*read_content(CLEAN_CSV[:-12]).read_all(), values=values)


def test_missing_file_and_directory_are_rejected(tmp_path):
    with pytest.raises(InvalidInputError, match="no such file"):
        read_export(tmp_path / "absent.csv")
    with pytest.raises(InvalidInputError, match="not a regular file"):
        read_export(tmp_path)


@pytest.mark.parametrize("index", [0, 50])
@pytest.mark.parametrize("bad_row", [["soon", 1, 2, 3], ["", 1, 2, 3], ["2026-03-20T00:00:00Z", 1, 5, 2, 3]])
def test_bad_row_is_rejected_unless_skip_bad_rows_is_set(read_content, index, bad_row):
    content = format_csv([HEADER, *build_rows()[:index], bad_row, *build_rows()[index:]])
    with pytest.raises(InvalidInputError, match=rf"row {index + 2}\b.*--skip-bad-rows"):
        read_content(content)
    export = read_content(content, skip_bad_rows=True)
    assert_reference_readings(*export.read_all())
    assert "bad rows skipped: 1" in export.notes


def test_workbook_with_distant_cell_is_rejected_before_loading(read_content):
    output = io.BytesIO()
    with xlsxwriter.Workbook(output) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", "flow")
        sheet.write("XFD1048576", 1)
    with pytest.raises(InvalidInputError, match="save it as CSV"):
        read_content(output.getvalue())


@pytest.mark.parametrize("rows", [[HEADER, *build_rows()], [LONG_HEADER, *build_long_rows()]])
def test_sensor_limit_is_enforced(read_content, rows):
    with pytest.raises(InvalidInputError, match=r"inputs\.limits\.sensors"):
        read_content(format_csv(rows), config=InputConfig(limits=LimitsConfig(sensors=2)))


def test_asset_limit_is_enforced(read_content):
    rows = [["asset", *HEADER], *([f"pump-{index}", *row] for index, row in enumerate(build_rows()))]
    with pytest.raises(InvalidInputError, match=r"inputs\.limits\.assets"):
        read_content(format_csv(rows), config=InputConfig(limits=LimitsConfig(assets=79)))

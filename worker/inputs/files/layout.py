"""Detects whether a table is wide (a column per sensor) or long (a row per value), and the role of each column."""

import re
from dataclasses import dataclass, field

from worker.inputs.files import column_names
from worker.inputs.files.column_names import get_default_name, is_label_name, is_time_name, matches_role
from worker.inputs.files.columns import ColumnSelector, is_sensor_value


@dataclass
class ColumnLayout:
    """Column indices by role. The layout is long if it has a `tag_column`, and wide otherwise."""

    time_columns: tuple[int, ...] = ()  # one column; a date and a time of day; or year, month, day and so on
    asset_column: int | None = None
    tag_column: int | None = None
    dimension_columns: list[int] = field(default_factory=list)  # with the tag, they identify a series
    label_column: int | None = None
    value_columns: list[int] = field(default_factory=list)  # parsing may show that some contain text
    quality_columns: dict[int, int] = field(default_factory=dict)  # by value column
    excluded_columns: dict[int, str] = field(default_factory=dict)  # with the reason
    asset_candidates: list[int] = field(default_factory=list)  # may identify a machine; most likely first


def detect_layout(selector: ColumnSelector) -> ColumnLayout:
    layout = ColumnLayout(asset_column=selector.claim_asset_column(), excluded_columns=selector.excluded)
    requested_tags = selector.find_by_option(selector.options.tag_column, "--tag-column")
    selector.claim_first(requested_tags)
    layout.time_columns = selector.claim_time_columns()
    layout.label_column = selector.find_label_column()
    tags, values, qualities = _find_long_candidates(selector, requested_tags, layout)
    if tags and values:
        layout.tag_column = selector.claim_first(tags)
        _assign_long_columns(selector, layout, values[0], qualities[0] if qualities else None)
    else:
        _assign_wide_columns(selector, layout)
    return layout


def _find_long_candidates(
    selector: ColumnSelector, requested_tags: list[int], layout: ColumnLayout
) -> tuple[list[int], list[int], list[int]]:
    """Return the candidate tag, value and quality columns, best first. A wide table lacks tags or values."""
    names = selector.table.names
    texts = selector.find_by_type("text")
    numbers = selector.find_by_type("number")
    is_headerless = not selector.table.has_header
    if is_headerless and layout.time_columns and texts and 1 <= len(numbers) <= len(selector.unclaimed) - 1 <= 2:
        return requested_tags or texts, numbers, [*numbers[1:], *texts[1:]]
    qualities = sorted(
        selector.find_by_role(column_names.QUALITY),
        key=lambda column: ("status" in names[column].lower(), "opc" not in names[column].lower()),
    )
    tag_named = sorted(selector.find_by_role(column_names.TAG), key=lambda column: column not in texts)
    tags = requested_tags or [
        column for column in tag_named if not all(map(is_sensor_value, selector.sample_cells[column]))
    ]
    other_numbers = [
        column
        for column in numbers
        if column not in (*tags[:1], *qualities, layout.label_column) and not _is_row_number(selector, column)
    ]
    values = [column for column in selector.find_by_role(column_names.VALUE) if column not in tags]
    if len(other_numbers) > 1 and not requested_tags:  # beside other numeric columns, V is a voltage
        values = [column for column in values if len(selector.name_keys[column]) > 1]
    if not values and (requested_tags or (tags and len(other_numbers) == 1 and selector.name_keys[tags[0]] != "name")):
        values = other_numbers[:1]
    return tags, values, qualities


def _assign_long_columns(
    selector: ColumnSelector, layout: ColumnLayout, value_column: int, quality_column: int | None
) -> None:
    layout.value_columns = [value_column]
    if quality_column is not None:
        layout.quality_columns = {value_column: quality_column}
    unused = [column for column in selector.unclaimed + selector.kept if column not in (value_column, quality_column)]
    for column in unused:
        is_label = column == layout.label_column
        layout.excluded_columns[column] = "a label" if is_label else "not the tag, time, value or quality"
    layout.dimension_columns = _find_dimension_columns(selector, unused)
    unused = [column for column in unused if column not in layout.dimension_columns]
    layout.asset_candidates = sorted(
        (column for column in unused if len(set(selector.sample.to_series(column).head(5000))) <= 100),
        key=lambda column: (selector.types[column] != "text", len(set(selector.sample_cells[column])) < 2),
    )


def _find_dimension_columns(selector: ColumnSelector, unused: list[int]) -> list[int]:
    names = selector.table.names
    if "_field" in names and "_measurement" in names:  # In InfluxDB's annotated CSV, the tags follow the measurement.
        return [column for column in unused if column >= names.index("_measurement") and selector.sample_cells[column]]
    return [
        column
        for column in selector.find_by_role(column_names.DIMENSION)
        if column in unused
        and not (_is_row_number(selector, column) or all(map(is_sensor_value, selector.sample_cells[column])))
    ]


def _assign_wide_columns(selector: ColumnSelector, layout: ColumnLayout) -> None:
    names = selector.table.names
    candidates = selector.unclaimed + selector.kept
    columns_by_key = {selector.name_keys[column]: column for column in candidates}
    for column in selector.unclaimed:
        name = names[column]
        if is_label_name(name) or (name == "y" and set(selector.sample_cells[column]) <= {"0", "1", "0.0", "1.0"}):
            layout.excluded_columns[column] = "a label"
        elif (value_column := _find_flagged_column(selector, column, columns_by_key)) is not None:
            layout.quality_columns[value_column] = column
            layout.excluded_columns[column] = f"the quality of {names[value_column]}"
        elif selector.types[column] in ("datetime", "date", "time_of_day") or is_time_name(name):
            layout.excluded_columns[column] = "another time"
        elif matches_role(column_names.DATE_COMPONENT, name):
            layout.excluded_columns[column] = "part of a date"
        elif _is_row_number(selector, column):
            layout.excluded_columns[column] = "a row number"
    layout.asset_candidates = [
        column for column in selector.find_by_type("text") if column not in layout.excluded_columns
    ]
    layout.value_columns = sorted(column for column in candidates if column not in layout.excluded_columns)
    for column in selector.find_by_role(column_names.QUALITY):
        if column in layout.value_columns and _has_quality_words(selector.sample_cells[column]):
            layout.value_columns.remove(column)
            layout.quality_columns = dict.fromkeys(layout.value_columns, column) | layout.quality_columns
            layout.excluded_columns[column] = "the rows' quality"


def _find_flagged_column(selector: ColumnSelector, column: int, columns_by_key: dict[str, int]) -> int | None:
    """Return the value column whose quality flags `column` holds, such as "flow" for "flow_quality"."""
    suffixes = "quality|validity|status|q" if _has_quality_words(selector.sample_cells[column]) else "quality|validity"
    match = re.fullmatch(f"(.*)({suffixes})", selector.name_keys[column])
    if not match or not match[1]:
        return None
    return columns_by_key.get(match[1], columns_by_key.get(match[1] + "value"))


def _has_quality_words(cells: list[str]) -> bool:
    return 2 * sum(cell.casefold().startswith(("good", "bad", "uncertain", "{")) for cell in cells) > len(cells)


def _is_row_number(selector: ColumnSelector, column: int) -> bool:
    """Decide by name and content. The name is not enough: NO is also a gas, and ID an induced-draft fan."""
    name = selector.table.names[column]
    cells = selector.sample_cells[column]
    if matches_role(column_names.INDEX, name):
        return True
    if len(cells) < 2 or not all(re.fullmatch(r"\d+([.,]0+)?", cell) for cell in cells):
        return False
    differences = selector.compute_differences(column)
    is_unnamed = name == get_default_name(column)
    if name == "#" or (is_unnamed and column == 0 and selector.table.has_header):
        return True
    if selector.name_keys[column] and matches_role(column_names.ROW_NUMBER, name):
        return len(set(cells)) == len(cells) or bool(max((differences >= 0).mean(), (differences <= 0).mean()) > 0.9)
    return (is_unnamed or len(differences) >= 20) and set(differences) in ({1}, {-1})

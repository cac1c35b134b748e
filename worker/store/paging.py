"""Pages of a listing, and the cursors that address them."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

import msgspec
import sqlalchemy as sql
from msgspec import Meta
from sqlalchemy import Engine, Select

from worker.errors import InvalidInputError
from worker.readings import to_datetime, to_timestamp

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
MAX_SEARCH_LENGTH = 200


class ListQuery(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The parameters of every listing."""

    search: Annotated[
        str, Meta(max_length=MAX_SEARCH_LENGTH, description="Words that must all occur, in any case and accents.")
    ] = ""
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE, description="The most items to return.")] = DEFAULT_PAGE_SIZE
    cursor: Annotated[str, Meta(description="The previous page's `next_cursor`.")] = ""


class Page[T](msgspec.Struct, frozen=True):
    """One page of a listing. `next_cursor` is null on the last page."""

    items: list[T]
    next_cursor: str | None


def slice_page[T](items: Sequence[T], query: ListQuery) -> Page[T]:
    """Return a page of an in-memory listing, whose cursor is an offset."""
    offset = _parse_offset(query.cursor)
    end = offset + query.limit
    return Page(list(items[offset:end]), str(end) if end < len(items) else None)


def fetch_offset_page[T](
    engine: Engine, select: Select[*tuple[Any, ...]], record_type: type[T], query: ListQuery
) -> Page[T]:
    """Return a page of the ordered `select`, whose cursor is an offset."""
    offset = _parse_offset(query.cursor)
    records = fetch_records(engine, select.offset(offset).limit(query.limit + 1), record_type)
    return Page(records[: query.limit], str(offset + query.limit) if len(records) > query.limit else None)


def fetch_newest_page[T](
    engine: Engine, select: Select[*tuple[Any, ...]], time_name: str, record_type: type[T], query: ListQuery
) -> Page[T]:
    """Return a page of `select`, in descending order of the columns `time_name` and `id`.

    The cursor holds the last row's key, so that rows that arrive meanwhile neither repeat nor hide any.
    """
    time_column = select.selected_columns[time_name]
    id_column = select.selected_columns["id"]
    if query.cursor:
        last_time, last_id = _parse_key(query.cursor, isinstance(id_column.type, sql.Integer))
        select = select.where(time_column <= last_time, (time_column < last_time) | (id_column < last_id))
    select = select.order_by(time_column.desc(), id_column.desc()).limit(query.limit + 1)
    records: list[Any] = fetch_records(engine, select, record_type)
    if len(records) <= query.limit:
        return Page(records, None)
    last_record = records[query.limit - 1]
    return Page(records[: query.limit], f"{to_timestamp(getattr(last_record, time_name))}_{last_record.id}")


def fetch_records[T](engine: Engine, select: Select[*tuple[Any, ...]], record_type: type[T]) -> list[T]:
    """Return the rows of `select`, whose column names are the encoded field names of `record_type`."""
    with engine.connect() as connection:
        result = connection.execute(select)
        names = list(map(str, result.keys()))
        return [msgspec.convert(dict(zip(names, row, strict=True)), record_type) for row in result]


def _parse_offset(cursor: str) -> int:
    if cursor and not (cursor.isdecimal() and len(cursor) <= 9):
        raise _build_cursor_error(cursor)
    return int(cursor or 0)


def _parse_key(cursor: str, has_integer_id: bool) -> tuple[datetime, int | str]:
    timestamp, _, row_id = cursor.partition("_")
    try:
        return to_datetime(int(timestamp)), int(row_id[:18]) if has_integer_id else row_id
    except ValueError, OverflowError:
        raise _build_cursor_error(cursor) from None


def _build_cursor_error(cursor: str) -> InvalidInputError:
    return InvalidInputError(f"cursor must be a next_cursor of this listing, got {cursor[:100]!r}")

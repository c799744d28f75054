"""Tables whose columns already have types: pandas frames and Parquet files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from frnn.primitives.errors import InputError
from frnn.sources.tables import limits
from frnn.sources.tables.table import Table
from frnn.sources.tables.values import parse_cells


def read_frame(frame: pd.DataFrame, name: str, decimal: str | None) -> Table:
    """Named levels of the index count as columns, as after `set_index(["shot", "time"])`."""
    limits.check_limit(name, frame.shape[1], limits.COLUMNS, "columns")
    named = [
        (level, frame.index.get_level_values(i))
        for i, level in enumerate(frame.index.names)
        if level not in (None, "line", "row")
    ]
    named += frame.items()
    headers = [str(header) for header, _ in named]
    try:
        columns = [to_arrow(column) for _, column in named]
    except UnicodeError as error:
        raise InputError(f"{name}: holds text that is not valid Unicode: {error}") from error
    return typed_table(name, "data frame", headers, columns, decimal)


def typed_table(
    name: str, format: str, headers: list[str], columns: list[pa.ChunkedArray], decimal: str | None
) -> Table:
    if not columns:
        raise InputError(f"{name}: has no columns")
    headers = [header.strip() for header in headers]
    columns = [_plain(column) for column in columns]
    return parse_cells(
        Table(name, format, headers, columns, np.arange(len(columns[0])), "row"), decimal
    )


def to_arrow(column: pd.Series | pd.Index) -> pa.ChunkedArray:
    if isinstance(column.dtype, pd.SparseDtype):
        column = pd.Series(np.asarray(column))
    elif isinstance(column.dtype, np.dtype) and not column.dtype.isnative:
        column = pd.Series(np.asarray(column).astype(column.dtype.newbyteorder("=")))
    try:
        array = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):  # a mixture, such as numbers and words
        array = pa.array(column.astype("string"), from_pandas=True)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column in the commonest type that holds its values."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_null(column.type) or pa.types.is_float16(column.type):
        return column.cast(pa.float32())
    if pa.types.is_decimal(column.type) or pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        try:
            return column.cast(pa.large_string())
        except pa.ArrowInvalid:
            return column
    return column


def read_parquet(path: Path, decimal: str | None) -> Table:
    name = str(path)
    with path.open("rb") as stream:
        try:
            file = pq.ParquetFile(stream)
            limits.check_limit(name, file.metadata.num_columns, limits.COLUMNS, "columns")
            limits.check_limit(name, _values(file.metadata), limits.VALUES, "values")
            table = file.read()
            table.validate(full=True)
            headers = table.column_names
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: is a truncated or damaged Parquet file: {error}") from error
    return typed_table(name, "Parquet table", headers, table.columns, decimal)


def _values(metadata: pq.FileMetaData) -> int:
    """Counted from the footer, so that a small file cannot unpack into more than memory holds."""
    groups = (metadata.row_group(i) for i in range(metadata.num_row_groups))
    return sum(group.column(i).num_values for group in groups for i in range(group.num_columns))

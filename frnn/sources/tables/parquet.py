"""Parquet files, whose columns keep their own types."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from frnn.primitives.errors import InputError
from frnn.sources.tables import limits
from frnn.sources.tables.frame import typed_table
from frnn.sources.tables.table import Table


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

"""Shots in an xarray Dataset, which is used through its methods so that xarray stays optional."""

from typing import Any

import numpy as np

from frnn.primitives.errors import InputError, suggest
from frnn.primitives.wording import counted, listed
from frnn.sources.arrays import is_disruption_time, open_columns
from frnn.sources.source import ReadOptions, Source
from frnn.sources.tables import find_column, limits

NAME = "the dataset"


def open_dataset(dataset: Any, options: ReadOptions) -> Source:
    """Shot and time are two dimensions, or lie along one. A further dimension makes a profile."""
    variables = {str(name): variable for name, variable in dataset.variables.items()}
    shot, time = (_required(variables, role, options) for role in ("shot", "time"))
    dims = dict.fromkeys((*variables[shot].dims, *variables[time].dims))
    sizes = {dim: dataset.sizes[dim] for dim in dims}
    along = set(variables[time].dims) - set(variables[shot].dims) or set(variables[time].dims)
    bookkeeping = {find_column(variables, name) for name in options.columns.model_dump().values()}

    columns, coordinates, signals, others = {}, {}, [], []
    for name, variable in variables.items():
        header, extra = _header(name, variable), [dim for dim in variable.dims if dim not in sizes]
        if (name in bookkeeping or is_disruption_time(name)) and not extra:
            columns[header] = _rows(name, variable, sizes, extra)
        elif name in dataset.coords:
            continue
        elif along <= set(variable.dims) and len(extra) < 2 and variable.dtype.kind in "biuf":
            columns[header] = _rows(name, variable, sizes, extra)
            signals += [columns[header]] if variable.dtype.kind == "f" else []
            if extra and extra[0] in variables and variables[extra[0]].dtype.kind in "iuf":
                coordinates[name] = variables[extra[0]].values.astype(np.float64)
        else:
            others.append(repr(name))

    if len(sizes) > 1 and signals:  # shots of unequal length are padded, and padding is no gap
        real = np.any([~np.isnan(s).reshape(len(s), -1).all(axis=1) for s in signals], axis=0)
        columns = {header: column[real] for header, column in columns.items()}
    source = open_columns(columns, options, NAME, "xarray dataset", coordinates)
    if others:
        note = (
            f"Passed over {counted(len(others), 'variable')}, neither signals in time nor profiles"
        )
        source.notes = [*source.notes, f"{note}: {listed(others, 8)}."]
    return source


def _required(variables: dict[str, Any], role: str, options: ReadOptions) -> str:
    name = getattr(options.columns, role)
    if found := find_column(variables, name):
        return found
    raise InputError(
        f"{NAME}: has no variable or coordinate {name!r}{suggest(name, variables) or '.'} "
        f"Set columns.{role} to its name"
    )


def _header(name: str, variable: Any) -> str:
    unit = variable.attrs.get("units")
    return f"{name} [{unit}]" if unit and not name.endswith(("]", ")")) else name


def _rows(name: str, variable: Any, sizes: dict[Any, int], extra: list[Any]) -> np.ndarray:
    """(rows,) or (rows, channels), repeated along the dimensions that the variable lacks."""
    spread = variable.set_dims(sizes | {dim: variable.sizes[dim] for dim in extra})
    limits.check_limit(f"{NAME}, {name!r}", spread.size, limits.VALUES, "values")
    values = spread.transpose(*sizes, *extra).values
    return values.reshape(int(np.prod(list(sizes.values()))), *values.shape[len(sizes) :])

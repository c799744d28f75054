"""Which reader a source needs, decided by its content and never by its name."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from frnn.primitives.errors import InputError
from frnn.sources.archives.recognise import open_archive
from frnn.sources.corrections import Corrected, Correction, outstanding
from frnn.sources.folders import open_folder
from frnn.sources.formats import is_zarr
from frnn.sources.iterable import IterableSource
from frnn.sources.labelling import label_from_lists
from frnn.sources.memory import is_dataset, open_arrays, open_dataset
from frnn.sources.one_file import open_file
from frnn.sources.quench import QuenchLabelled
from frnn.sources.source import ReadOptions, Source
from frnn.sources.tables.long_table import open_frame
from frnn.sources.tree import open_tree


def open_source(path: Path, options: ReadOptions) -> Source:
    """The shots in a file or folder."""
    if options.other_trees and not (path.is_dir() and open_tree(path, options.but(other_trees=()))):
        raise InputError(f"{path}: is not an FRNN signal tree, so other_trees cannot add to it")
    if archive := open_archive(path, options):
        return labelled(archive, options)
    if not path.is_dir() or is_zarr(path):
        return labelled(open_file(path, options), options)
    if tree := open_tree(path, options):
        return labelled(tree, options, tree.lists)
    return labelled(open_folder(path, options), options)


def open_memory(data: Any, options: ReadOptions) -> Source:
    """The shots in a Python object."""
    if isinstance(data, pd.DataFrame):
        return labelled(open_frame(data, options), options)
    if is_dataset(data):
        return labelled(open_dataset(data, options), options)
    if isinstance(data, Mapping | np.ndarray):
        return labelled(open_arrays(data, options), options)
    if isinstance(data, Iterable):
        return labelled(IterableSource(data, options), options)
    raise InputError(
        f"shots cannot be read from a {type(data).__name__}; give a path, a pandas DataFrame, "
        "an xarray Dataset, a structured array, a mapping of arrays or an iterable of shots"
    )


def labelled(
    source: Source,
    options: ReadOptions,
    lists: Sequence[Path] = (),
    done: Sequence[Correction] = (),
) -> Source:
    """Lists label first, the quench rule labels whatever they leave, and corrections overrule both.

    `done` holds the corrections that a store has been through already.
    """
    given = label_from_lists(
        source, options, [p for p in lists if p.resolve() != options.corrections]
    )
    if options.quench:
        given = QuenchLabelled(given, options.quench)
    asked = outstanding(options, source.shots, done)
    return Corrected(source, given, asked) if asked else given

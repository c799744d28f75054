"""Writing the files that users ask for, without losing what was there before."""

from itertools import count
from pathlib import Path


def keep_aside(path: Path) -> Path:
    """Rename a file to the first free name of NAME.1.EXT, NAME.2.EXT..., and return that name."""
    for number in count(1):
        kept = path.with_name(f"{path.stem}.{number}{path.suffix}")
        try:
            kept.touch(exist_ok=False)  # reserves the name, also against other processes
        except FileExistsError:
            continue
        break
    return path.replace(kept)

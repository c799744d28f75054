"""Writing a predictor into a folder as C or ONNX, over nothing but an earlier export."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from frnn.export.c import c_files, check_name
from frnn.export.onnx_file import onnx_files, require_onnx
from frnn.export.reference import reference_episodes
from frnn.predictor.step import StepSpec, predictor_step
from frnn.primitives.errors import InputError
from frnn.primitives.files import atomic, read_versioned, write_text
from frnn.primitives.step import Episode, Step

MANIFEST, VERSION = "export.json", 1


def write_export(folder: Path, files: Mapping[str, bytes]) -> None:
    """The manifest keeps each file's digest, so that one edited since counts as the user's."""
    manifest, earlier = folder / MANIFEST, {}
    if manifest.exists():
        earlier = read_versioned(manifest, VERSION, lambda values: dict(values["sha256"]))
    digests = {name: _digest(content) for name, content in files.items()}
    for name, digest in digests.items():
        path = folder / name
        if path.exists() and (
            not path.is_file() or _digest(path.read_bytes()) not in (digest, earlier.get(name))
        ):
            cause = "has been edited since it was exported" if name in earlier else "is no export"
            raise InputError(f"{path}: {cause}; it was left alone, and nothing was written")
    for name, content in files.items():
        with atomic(folder / name) as scratch:
            scratch.write_bytes(content)
        earlier[name] = digests[name]
        write_text(manifest, json.dumps({"version": VERSION, "sha256": earlier}, indent=2) + "\n")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


_FORMATS = {"c": (c_files, ".h"), "onnx": (onnx_files, ".onnx")}


def export(wiring: StepSpec, out: Path, format: str, name: str) -> Path:
    """Gives the path of the header, or of the ONNX file."""
    if wiring.design.model.type == "neighbours":
        raise InputError(
            "the neighbours baseline searches the training shots that it remembers, and cannot "
            "be exported; it streams in Python, and every other model exports"
        )
    write = exporter(out, format, name)
    return write(predictor_step(wiring), reference_episodes(wiring))


def exporter(out: Path, format: str, name: str) -> Callable[[Step, Sequence[Episode]], Path]:
    """Refuses bad arguments now, since making a step and its reference takes seconds."""
    if format not in _FORMATS:
        raise InputError(f"format: should be {' or '.join(_FORMATS)}, not '{format}'")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file, where a folder is to be written")
    check_name(name)
    if format == "onnx":
        require_onnx()
    files, suffix = _FORMATS[format]

    def write(step: Step, reference: Sequence[Episode]) -> Path:
        write_export(out, files(step, reference, name))
        return out / f"{name}{suffix}"

    return write

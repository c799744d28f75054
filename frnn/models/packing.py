"""Normalises and packs shots on a GPU, which for many long shots is far faster than the host.

The host only reads. Its threads lay raw shots end to end in pieces of one size, so that a single
compiled program normalises them all. The inputs equal `Normaliser`'s but for float32 rounding.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import SingleDeviceSharding
from numpy.typing import DTypeLike

from frnn.hardware.devices import Devices, distribute, sharding_over
from frnn.hardware.shards import Worker, shards_of
from frnn.preprocess.batches import MASKED, PackedShots, Place, ShotInputs
from frnn.preprocess.features import in_bands
from frnn.preprocess.normalise import Normaliser
from frnn.primitives.scratch import release
from frnn.primitives.shot import Shot, lead_of
from frnn.primitives.threads import for_each, in_groups, in_threads, reading_threads

_PLATFORMS = ("gpu",)
"""A TPU lacks the float64 that the quantile normaliser needs."""
_FEWEST_VALUES = 2**26
"""The host normalises fewer inputs than this in less time than the programs take to compile."""
_VALUES_A_PIECE = 2**23
_THREADS_WITHOUT_MEMORY = 2
"""Each thread holds pieces, so there are only this many when the shots must go to disk."""
_BITS_OF_A_SIZE = 4
"""Sizes are rounded up to so many leading bits, so that compiled programs serve again."""


def inputs_for(worker: Worker, inputs: ShotInputs) -> ShotInputs:
    """Give the same inputs, to be packed by the worker itself wherever that is the faster way."""
    normaliser = inputs.normaliser
    if (
        worker.platform in _PLATFORMS
        and shards_of(worker) == 1
        and sum(inputs.lengths) * normaliser.features >= _FEWEST_VALUES
        and 2 * max(inputs.lengths) * normaliser.features <= _VALUES_A_PIECE
        and not normaliser.smooths
    ):
        return DeviceInputs(inputs.lengths, inputs.read, normaliser, inputs.scratch, device=worker)
    return inputs


def on_devices(packed: Sequence[PackedShots], devices: Devices) -> PackedShots:
    """Do as `distribute` does with each own worker's shots, which may be on its device already."""
    if isinstance(packed[0].inputs, np.ndarray):
        return distribute(packed, devices)

    def join(*parts: jax.Array) -> jax.Array:
        shape = (len(devices), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding_over(devices), list(parts))

    return jax.tree.map(join, *packed)


def shapes_on_devices(
    inputs: ShotInputs, size: int, dtype: DTypeLike, devices: Devices
) -> PackedShots:
    """Give the shapes that `on_devices` will have, if each worker packs `size` time steps."""
    if isinstance(inputs_for(devices[0], inputs), DeviceInputs):
        size = _rounded_up(size)

    def on_each(column: np.ndarray) -> jax.ShapeDtypeStruct:
        shape = (len(devices), size, *column.shape[1:])
        return jax.ShapeDtypeStruct(shape, column.dtype, sharding=sharding_over(devices))

    return jax.tree.map(on_each, inputs.allocate(1, dtype))


def _rounded_up(size: int) -> int:
    return size + -size % (1 << max(size.bit_length() - _BITS_OF_A_SIZE, 0))


class _Piece(NamedTuple):
    """Whole shots of one machine, end to end, and then padding."""

    values: np.ndarray
    """(time steps, channels) float32 in physical units, with profiles in their bands."""
    missing: np.ndarray
    """(time steps, signals) bool, with no columns unless the model is told of gaps."""
    lead: np.ndarray
    shot: np.ndarray
    """These two are as in `PackedShots`."""


class _SentPiece(NamedTuple):
    machine: str
    piece: _Piece
    places: np.ndarray
    """(time steps,) where each is to be packed. Those of the padding lie beyond the end."""


@dataclass(frozen=True, kw_only=True)
class DeviceInputs(ShotInputs):
    device: jax.Device

    def pack(self, shots: Iterable[int], place: Place, size: int, dtype: DTypeLike) -> PackedShots:
        """Pack into the scratch folder if there is one, and otherwise on the device.

        Arrays on the device have a leading device axis of one, and may have more than `size` time
        steps, of which the last are masked.
        """
        size = size if self.scratch else _rounded_up(size)
        normalise, buffers = _normalising(self.normaliser.model_dump_json()), threading.local()

        def send(group: list[int]) -> list[_SentPiece]:
            # Buffers are reused, since fresh memory costs more than filling it. A CPU's cannot be,
            # because it computes from this very memory.
            sent, by_machine = [], defaultdict(list)
            for index in group:
                shot = self.read(index)
                by_machine[shot.id.machine].append((index, shot))
            for machine, own in by_machine.items():
                if self.device.platform == "cpu" or not hasattr(buffers, "piece"):
                    buffers.piece = self._empty_piece()
                places = self._fill(buffers.piece, own, place, size)
                piece = jax.block_until_ready(jax.device_put(buffers.piece, self.device))
                sent.append(_SentPiece(machine, piece, places))
            return sent

        def normalised(sent: _SentPiece) -> tuple[PackedShots, np.ndarray]:
            with jax.enable_x64(True):
                return normalise(sent.piece, sent.machine), sent.places

        # A group closes with the shot that fills it, for which its piece must still have room.
        full = self._steps_a_piece - max(self.lengths) + 1
        groups = in_groups(sorted(shots), self.lengths.__getitem__, full)
        threads = _THREADS_WITHOUT_MEMORY if self.scratch else reading_threads()
        pieces = (normalised(sent) for group in in_threads(send, groups, threads) for sent in group)
        if self.scratch:
            on_disk = self.allocate(size, dtype)
            for_each(lambda piece: _write_on_host(on_disk, *piece), pieces, _THREADS_WITHOUT_MEMORY)
            return on_disk
        packed = _allocating(size, self.normaliser.features, np.dtype(dtype), self.device)()
        for piece, places in pieces:
            packed = _write(packed, piece, places)
        return packed

    @property
    def _steps_a_piece(self) -> int:
        return _VALUES_A_PIECE // self.normaliser.features

    def _empty_piece(self) -> _Piece:
        steps, normaliser = self._steps_a_piece, self.normaliser
        flags = len(normaliser.channels) if normaliser.settings.mark_missing else 0
        return _Piece(
            values=np.zeros((steps, sum(normaliser.banded)), np.float32),
            missing=np.zeros((steps, flags), bool),
            lead=np.zeros(steps, np.float32),
            shot=np.zeros(steps, np.int32),
        )

    def _fill(
        self, piece: _Piece, shots: Iterable[tuple[int, Shot]], place: Place, size: int
    ) -> np.ndarray:
        """Copy the shots into the piece, and give the places of its time steps among `size`."""
        end, normaliser = 0, self.normaliser
        places = np.arange(size, size + len(piece.shot), dtype=np.int32 if size < 2**30 else int)
        for index, shot in shots:
            own, where = slice(end, end + len(shot.time)), place(index)
            bands = normaliser.settings.bands
            piece.values[own] = in_bands(np, shot.values, normaliser.channels, bands)
            if normaliser.settings.mark_missing:
                piece.missing[own] = shot.missing
            piece.lead[own], piece.shot[own] = lead_of(shot.time, shot.label), index
            places[own] = np.arange(where.start, where.stop) if isinstance(where, slice) else where
            end = own.stop
        piece.shot[end:] = MASKED
        return places


@functools.lru_cache(maxsize=4)
def _normalising(stored: str) -> Callable[[_Piece, str], PackedShots]:
    """Compile a normaliser, which comes as JSON so that equal ones share their programs."""
    normaliser = Normaliser.model_validate_json(stored)

    def normalise(piece: _Piece, machine: str) -> PackedShots:
        def has_passed(span: int) -> jax.Array:
            """Say where the time step `span` before is of the same shot."""
            is_within = jnp.arange(len(piece.shot)) >= span
            return is_within & (jnp.roll(piece.shot, span) == piece.shot)

        def change(span: int) -> jax.Array:
            difference = piece.values - jnp.roll(piece.values, span, axis=0)
            return jnp.where(has_passed(span)[:, None], difference, np.nan)

        x = jnp.hstack([piece.values, *map(change, normaliser.settings.changes)])
        x = jax.vmap(lambda row: normaliser.scale_step(jnp, row, machine))(x)
        inputs = jnp.hstack([x, piece.missing.astype(np.float32)])
        return PackedShots._make([inputs, piece.lead, ~has_passed(1), piece.shot])

    return jax.jit(normalise, static_argnums=1)


@functools.lru_cache(maxsize=16)
def _allocating(
    size: int, features: int, dtype: np.dtype, device: jax.Device
) -> Callable[[], PackedShots]:
    def masked() -> PackedShots:
        inputs, shot = jnp.zeros((1, size, features), dtype), jnp.full((1, size), MASKED, np.int32)
        lead, first = jnp.zeros((1, size), np.float32), jnp.zeros((1, size), bool)
        return PackedShots._make([inputs, lead, first, shot])

    return jax.jit(masked, out_shardings=SingleDeviceSharding(device))


@functools.partial(jax.jit, donate_argnums=0)
def _write(packed: PackedShots, piece: PackedShots, places: np.ndarray) -> PackedShots:
    def write(whole: jax.Array, part: jax.Array) -> jax.Array:
        part = part.astype(whole.dtype)
        return whole[0].at[places].set(part, mode="drop", unique_indices=True)[None]

    return jax.tree.map(write, packed, piece)


def _write_on_host(packed: PackedShots, piece: PackedShots, places: np.ndarray) -> None:
    places = places[places < len(packed.shot)]
    for whole, part in zip(packed, piece, strict=True):
        whole[places] = np.asarray(part.astype(whole.dtype))[: len(places)]
    release(*packed)

"""Reads rows of an HDF5 dataset from several threads at once.

h5py reads under one lock and holds the GIL, and HDF5 checks a chunk's checksum whenever it loads
the chunk. Here the chunks' bytes are read straight from the file, and each is checked only once.
"""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Sequence

import h5py
import numpy as np

_CHECKSUM_BYTES = 4
_MODULUS = 2**16 - 1
_BLOCK = 256
"""Words are summed in blocks of this many, since sums in 32 bits are the faster."""
_CHUNKS_AT_ONCE = 32
"""So many neighbours are checked together, since every call to NumPy hands over the GIL."""
_GROUPS_AHEAD = 16
_LARGEST_CHUNK = 2**24
"""In bytes. The sums of a larger chunk's checksum could overflow."""

VerifiedChunks = dict[int, list[bool]]
"""For each group of `_CHUNKS_AT_ONCE` that has been checked, which of its chunks are intact."""
_Piece = tuple[int, memoryview | bytearray]
"""An address in the file, and the buffer that is to be filled from there."""


class RowReader:
    """Reads a dataset that never changes. Whatever is unusual or damaged is left to h5py."""

    def __init__(self, dataset: h5py.Dataset, verified: VerifiedChunks | None = None) -> None:
        """`verified` is what an earlier reader of the same file found."""
        self._dataset, self._file = dataset, dataset.file.id
        self._shape, self._dtype = dataset.shape, dataset.dtype
        self._chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        self._row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize
        self._chunk_bytes = self._chunk_rows * self._row_bytes
        self.verified = dict(verified or {})
        self._checking: dict[int, threading.Lock] = defaultdict(threading.Lock)
        self._found: list[int] | None = None
        self._finding = threading.Lock()

    def read(self, start: int, stop: int) -> np.ndarray:
        """Give `dataset[start:stop]`, as a new array."""
        addresses = self._addresses
        if not (addresses and 0 <= start < stop <= self._shape[0]):
            return self._dataset[start:stop]
        rows = np.empty((stop - start, *self._shape[1:]), self._dtype)
        target, size = rows.data.cast("B"), self._chunk_bytes
        chunks = range(start // self._chunk_rows, math.ceil(stop / self._chunk_rows))
        for first in range(0, len(chunks), _CHUNKS_AT_ONCE):
            some, pieces = chunks[first : first + _CHUNKS_AT_ONCE], list[_Piece]()
            for chunk in some:
                place = chunk * size - start * self._row_bytes  # of the chunk's start in `target`
                address = addresses[chunk] + max(-place, 0)
                pieces.append((address, target[max(place, 0) : place + size]))
                # Reading the checksum too leaves no gap before a chunk that follows in the file.
                pieces.append((address + len(pieces[-1][1]), bytearray(_CHECKSUM_BYTES)))
            if not (all(map(self._is_intact, some)) and self._fill(pieces)):
                return self._dataset[start:stop]
        return rows

    @property
    def _addresses(self) -> list[int]:
        """They are found at the first read, since many callers open a file only for its index."""
        with self._finding:
            if self._found is None:
                self._found = self._find_addresses()
            return self._found

    def _find_addresses(self) -> list[int]:
        """Where each chunk lies in the file, if all are whole rows followed by a checksum alone."""
        dataset, found = self._dataset, list[h5py.h5d.StoreInfo]()
        is_plain = (
            dataset.fletcher32
            and dataset.id.get_create_plist().get_nfilters() == 1
            and dataset.chunks[1:] == self._shape[1:]
            and self._chunk_bytes <= _LARGEST_CHUNK
            and dataset.file.driver == "sec2"
            and hasattr(dataset.id, "chunk_iter")  # An old HDF5 lacks it.
        )
        if not is_plain:
            return []
        dataset.id.chunk_iter(found.append)
        if len(found) != math.ceil(self._shape[0] / self._chunk_rows):
            return []
        return [chunk.byte_offset for chunk in sorted(found)]

    def _is_intact(self, chunk: int) -> bool:
        """While another thread checks this chunk's group, this one checks the groups after it."""
        group, place = divmod(chunk, _CHUNKS_AT_ONCE)
        later = group
        while group not in self.verified:
            is_far = later == group + _GROUPS_AHEAD
            self._check_once(group if is_far else later, wait=is_far)
            later += 1
        return self.verified[group][place]

    def _check_once(self, group: int, wait: bool) -> None:
        if group not in self.verified and (lock := self._checking[group]).acquire(blocking=wait):
            try:
                addresses = self._addresses[group * _CHUNKS_AT_ONCE : (group + 1) * _CHUNKS_AT_ONCE]
                if addresses and group not in self.verified:
                    self.verified[group] = self._check(addresses)
            finally:
                lock.release()

    def _check(self, addresses: Sequence[int]) -> list[bool]:
        """Say of the chunk at each address whether its checksum is right."""
        size, count = self._chunk_bytes, len(addresses)
        contents = np.empty((count, math.ceil(size / 2 / _BLOCK) * 2 * _BLOCK), np.uint8)
        contents[:, size:] = 0
        stored, pieces = np.empty((count, 2), "<u2"), []
        for address, content, checksum in zip(addresses, contents, stored.view("B"), strict=True):
            pieces += [(address, content[:size].data), (address + size, checksum.data)]
        if not self._fill(pieces):
            return [False] * count
        sums = _fletcher32(contents.view("<u2").reshape(count, -1, _BLOCK), math.ceil(size / 2))
        return (sums == stored % _MODULUS).all(axis=1).tolist()

    def _fill(self, pieces: Sequence[_Piece]) -> bool:
        """Fill each buffer from its address, and say whether the file held enough.

        Buffers that adjoin in the file take one call, since each call hands over the GIL.
        """
        runs: dict[int, list[memoryview | bytearray]] = {}
        end = None
        for address, buffer in pieces:
            if address != end:
                run = runs[address] = []
            run.append(buffer)
            end = address + len(buffer)
        file = self._file.get_vfd_handle()
        return all(os.preadv(file, run, at) == sum(map(len, run)) for at, run in runs.items())


def _fletcher32(blocks: np.ndarray, words: int) -> np.ndarray:
    """Give the two sums of each chunk's checksum, from (chunks, blocks, _BLOCK) zero-padded words.

    The first adds up the words, and the second weighs each by its distance from the end. HDF5 takes
    the words as big-endian, and swapping a word's bytes multiplies it by 256, modulo 65,535.
    """
    by_block, by_place = (blocks.sum(axis, np.uint32) for axis in (2, 1))
    weighted = by_block @ np.arange(words, 0, -_BLOCK) - by_place @ np.arange(_BLOCK)
    return np.stack([by_block.sum(1, np.int64), weighted], axis=1) % _MODULUS * 256 % _MODULUS

"""Following storages from their first use to their death, as the rows of a timeline."""

import threading
import weakref
from functools import partial

import torch
from torch import UntypedStorage

from labkit import torch_internals as internals
from labkit.measure.clues import Clues
from labkit.measure.loop_state import tensors_in
from labkit.timeline import Site
from labkit.timeline_builder import TimelineBuilder


class StorageFollower:
    """Gives a row to each storage on one kind of device. A weak reference sees it die."""

    def __init__(self, device_type: str) -> None:
        self.builder = TimelineBuilder()
        self._clues = Clues(self.builder)
        self._device_type = device_type
        self._rows: dict[int, int] = {}  # by the id of a storage that holds memory
        self._followed: dict[int, weakref.ref[UntypedStorage]] = {}  # every storage seen, even if it is empty
        self._streams = [torch.cpu.current_stream()]
        self._lock = threading.RLock()

    def rows_of(self, value: object) -> list[int]:
        """The rows that hold the tensors in `value`."""
        return [self._rows[id(storage)] for storage in self._storages(value) if id(storage) in self._rows]

    def _is_ours(self, storage: UntypedStorage) -> bool:
        return storage.device.type == self._device_type

    def _storages(self, value: object) -> list[UntypedStorage]:
        return [
            storage
            for tensor in ((value,) if isinstance(value, torch.Tensor) else tensors_in(value))
            for storage in internals.storages(tensor)
            if id(storage) in self._followed or self._is_ours(storage)
        ]

    def _add(self, storage: UntypedStorage, site: Site, category: str, *, earlier: bool = False) -> list[int]:
        key = self._follow(storage)
        if not storage.nbytes():
            return []
        stream = 0 if earlier else self._stream()
        self._rows[key] = self._alloc(storage.nbytes(), category, site, stream, earlier)
        return [self._rows[key]]

    def _follow(self, storage: UntypedStorage) -> int:
        if (key := id(storage)) not in self._followed:
            self._followed[key] = weakref.ref(storage, partial(self._died, key))
        return key

    def _alloc(self, nbytes: int, category: str, site: Site, stream: int, earlier: bool) -> int:
        return self.builder.alloc(nbytes, category, site, stream, earlier=earlier)

    def _free(self, row: int) -> None:
        self.builder.free(row)

    def _died(self, key: int, reference: object) -> None:
        with self._lock:
            self._followed.pop(key, None)
            if (row := self._rows.pop(key, None)) is not None:
                self._free(row)
                self._clues.note_freed(row)

    def _size(self, storage: UntypedStorage) -> int | None:
        """The size at which a storage was last seen, or None if it never was."""
        if (row := self._rows.get(id(storage))) is not None:
            return self.builder.nbytes[row]
        return 0 if id(storage) in self._followed else None

    def _stream(self) -> int:
        # FSDP switches between stand-in streams on the CPU just as it does between real ones on CUDA.
        stream = torch.cpu.current_stream()
        if stream not in self._streams:
            self._streams.append(stream)
        return self._streams.index(stream)

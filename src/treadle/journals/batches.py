"""Events as a journal stores them: rows of gzip, each of which names its format."""

import zlib
from collections.abc import Sequence

import msgspec

from treadle.core.errors import JournalError
from treadle.core.events import FORMAT, Stored, encode
from treadle.journals.formats import upgrade
from treadle.ports.journal import RunStatus

ROW_BYTES = 2**18
"""A long batch, such as a fork's, takes many rows, so that no statement runs into a server's timeout."""

UNREADABLE = (TypeError, ValueError, RecursionError, msgspec.MsgspecError)

_GZIP = 31  # zlib's `wbits` for the gzip container, whose CRC-32 is the checksum.
_format_2 = msgspec.json.Decoder(tuple[int, list[Stored]])


class Batch:
    """Events to append. Refuses any that would not read back, as they would spoil the run."""

    def __init__(self, events: Sequence[Stored], status: RunStatus) -> None:
        try:
            self._data, self.status_json = encode((FORMAT, events)), encode(status)
            self.events, self.size = _format_2.decode(self._data)[1], len(self._data)
        except UNREADABLE as error:
            raise JournalError(f"An event cannot be stored: {error}. Record plain JSON values.") from None
        self.first, self.seq, self.status = events[0], events[-1].seq, status.status
        if [event.seq for event in events] != [*range(self.first.seq, self.seq + 1)]:
            raise JournalError(f"The events from {self.first.seq} to {self.seq} are not numbered in order.")

    def rows(self) -> list[tuple[int, bytes]]:
        """The `seq` of each row's last event, and the row's data."""
        return _rows(self.events, self._data)


def _rows(events: Sequence[Stored], data: bytes) -> list[tuple[int, bytes]]:
    if len(data) <= ROW_BYTES or len(events) == 1:
        return [(events[-1].seq, _gzip(data))]
    halves = events[: len(events) // 2], events[len(events) // 2 :]
    return [row for half in halves for row in _rows(half, encode((FORMAT, half)))]


def _gzip(data: bytes) -> bytes:
    """With a window no larger than the data. Setting up the usual one takes longer than a short row does."""
    bits = min(max(len(data).bit_length(), 9), 15)
    packer = zlib.compressobj(1, wbits=_GZIP - 15 + bits, memLevel=bits - 7)
    return packer.compress(data) + packer.flush()


def unpack(row: bytes) -> list[Stored]:
    """A row's events, in today's format. Raises `zlib.error` or one of `UNREADABLE` if it is damaged."""
    data = zlib.decompress(row, _GZIP)
    if data.startswith(b"[{"):  # Format 1 is a bare array of events.
        return [upgrade(event) for event in msgspec.json.decode(data, type=list[Stored])]
    version, events = _format_2.decode(data)
    if version != FORMAT:
        raise ValueError(f"it has events of format {version}, which need a newer treadle")
    return events

"""Events as a journal stores them: rows of gzip, each of which names its format."""

import zlib
from collections.abc import Sequence
from operator import attrgetter

import msgspec

from treadle.core.errors import JournalError
from treadle.core.events import FORMAT, Stored, encode
from treadle.journals.formats import upgrade
from treadle.ports.journal import RunStatus

ROW_BYTES = 2**18
"""A long batch, such as a fork's, takes many rows, so that no statement runs into a server's timeout."""

UNREADABLE = (TypeError, ValueError, RecursionError, msgspec.MsgspecError)

_GZIP = 31  # zlib's `wbits` for the gzip container, whose CRC-32 is the checksum.
_events = msgspec.json.Decoder(list[Stored])
_seq = attrgetter("seq")
_format_2 = msgspec.json.Decoder(tuple[int, list[Stored]])


class Batch:
    """Events to append. Refuses any that would not read back, as they would spoil the run."""

    def __init__(self, events: Sequence[Stored], status: RunStatus) -> None:
        try:
            self._texts, self.status_json = [*map(encode, events)], encode(status)
            self.events = _events.decode(b"[%b]" % b",".join(self._texts))
        except UNREADABLE as error:
            raise JournalError(f"An event cannot be stored: {error}. Record plain JSON values.") from None
        self.first, self.seq, self.status = events[0], events[-1].seq, status.status
        self.size = sum(map(len, self._texts))
        if [*map(_seq, events)] != [*range(self.first.seq, self.seq + 1)]:
            raise JournalError(f"The events from {self.first.seq} to {self.seq} are not numbered in order.")

    def rows(self) -> list[tuple[int, bytes]]:
        """The `seq` of each row's last event, and the row's data."""
        rows, texts, size = [], [], 0
        for seq, text in enumerate(self._texts, self.first.seq):
            texts.append(text)
            if (size := size + len(text)) >= ROW_BYTES or seq == self.seq:
                rows.append((seq, _gzip(b"[%d,[%b]]" % (FORMAT, b",".join(texts)))))
                texts, size = [], 0
        return rows


def _gzip(data: bytes) -> bytes:
    """With a window no larger than the data. Setting up the usual one takes longer than a short row does."""
    bits = min(max(len(data).bit_length(), 9), 15)
    packer = zlib.compressobj(1, wbits=_GZIP - 15 + bits, memLevel=bits - 7)
    return packer.compress(data) + packer.flush()


def unpack(row: bytes) -> list[Stored]:
    """A row's events, in today's format. Raises `zlib.error` or one of `UNREADABLE` if it is damaged."""
    data = zlib.decompress(row, _GZIP)
    if data.startswith(b"[{"):  # Format 1 is a bare array of events.
        return [upgrade(event) for event in _events.decode(data)]
    version, events = _format_2.decode(data)
    if version != FORMAT:
        raise ValueError(f"it has events of format {version}, which need a newer treadle")
    return events

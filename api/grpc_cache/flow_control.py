"""`WindowLender`, which sits between a client's HTTP/2 frames and grpcio's, and lets a distant upload run ahead.

A client may send one window of data in each round trip. grpcio's windows are small, because each call may fill one that
nobody reads. So the lender adds to the WINDOW_UPDATE frames that grpcio sends, and holds the extra DATA frames until
grpcio has room for them:

- A stream gets a loan only while its method is reading and is waiting for the network. All loans share one budget.
- A connection's window is as good as unlimited. grpcio reopens its own whether or not any method reads, so while that
  is spent, the relay need only stop reading for a moment.
"""

import struct
from dataclasses import dataclass, field

# grpcio is configured with these. It reopens a window that is half spent, so a frame never needs to be split.
WINDOW_BYTES, MAX_FRAME_BYTES, MAX_STREAMS = 2**18, 2**14, 256
_TOTAL_LOAN_BYTES, _MAX_LOAN_BYTES = 64 * 2**20, 8 * 2**20
_CONNECTION_LOAN_BYTES = 2**28
# The rest is from RFC 9113. A frame's header has its length and type in one word, its flags, and its stream.
_HEADER, _INCREMENT = struct.Struct(">IBI"), struct.Struct(">I")
_PREFACE_BYTES, _FIRST_CONNECTION_WINDOW, _WITHOUT_RESERVED_BIT = 24, 65_535, 2**31 - 1
_DATA, _HEADERS, _RST_STREAM, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 3, 8, 9
_END_STREAM, _END_HEADERS = 1, 4


class Overrun(Exception):
    """The client has sent more than it was allowed to."""


@dataclass
class LoanBudget:
    """The bytes that all connections together may still lend."""

    free_bytes: int = _TOTAL_LOAN_BYTES


@dataclass
class _Stream:
    # This is how much grpcio is ready for. The client's window is larger by the loan, less what is held.
    window: int = WINDOW_BYTES
    loan: int = 0
    # These are whole frames. The count leaves out their headers, as a window does.
    held: bytearray = field(default_factory=bytearray)
    held_bytes: int = 0


class WindowLender:
    """One connection's windows. It takes bytes that are cut anywhere, and does no I/O."""

    def __init__(self, budget: LoanBudget) -> None:
        # While this is set, the caller must not read from the client.
        self.is_blocked = False
        self._budget = budget
        self._window = _FIRST_CONNECTION_WINDOW
        # This is added to grpcio's next update of the connection's window.
        self._owed = _CONNECTION_LOAN_BYTES
        # These are the streams on which the client may still send, and those of them that have frames held.
        self._streams: dict[int, _Stream] = {}
        self._holding: dict[int, _Stream] = {}
        self._last_stream = 0
        self._from_client = self._from_server = b""
        self._preface_left = _PREFACE_BYTES
        self._server_frame_left = 0
        # No other frame may come between a HEADERS frame and its CONTINUATIONs.
        self._is_in_headers = False

    def close(self) -> None:
        for number in list(self._streams):
            self._end_stream(number)

    def for_server(self, data: bytes = b"") -> bytes:
        """Take bytes from the client, and return all that grpcio now has room for. Call it after `for_client` too."""
        if not (data or self._holding or self.is_blocked):
            return b""
        view, self.is_blocked = memoryview(self._from_client + data), False
        start = min(self._preface_left, len(view))
        self._preface_left -= start
        ready: list[bytearray | memoryview] = [view[:start], *self._release_held()]
        while len(view) - start >= _HEADER.size:
            word, flags, number = _HEADER.unpack_from(view, start)
            size, kind, number = word >> 8, word & 0xFF, number & _WITHOUT_RESERVED_BIT
            if size > MAX_FRAME_BYTES:
                raise Overrun
            if (end := start + _HEADER.size + size) > len(view):
                break
            if kind != _DATA:
                self._note_client_frame(kind, flags, number)
                ready.append(view[start:end])
            elif (stream := self._streams.get(number)) and (stream.held or size > stream.window):
                self._hold(number, stream, view[start:end])
            elif size > self._window:
                self.is_blocked = True
                break
            else:
                self._spend(number, size, flags)
                ready.append(view[start:end])
            start = end
        self._from_client = bytes(view[start:])
        return b"".join([*ready, *self._release_held()])

    def for_client(self, data: bytes) -> bytes | bytearray:
        """Take bytes from grpcio, and return them with larger windows."""
        frames: bytes | bytearray = self._from_server + data
        start = self._server_frame_left
        while len(frames) - start >= _HEADER.size:
            word, _, number = _HEADER.unpack_from(frames, start)
            end = start + _HEADER.size + (word >> 8)
            if word & 0xFF == _WINDOW_UPDATE:
                if end > len(frames):
                    break
                (increment,) = _INCREMENT.unpack_from(frames, start + _HEADER.size)
                if extra := self._reopen(number, increment):
                    frames = frames if isinstance(frames, bytearray) else bytearray(frames)
                    _INCREMENT.pack_into(frames, start + _HEADER.size, increment + extra)
            elif word & 0xFF == _RST_STREAM:
                self._end_stream(number)
            start = end
        self._server_frame_left, self._from_server = max(start - len(frames), 0), bytes(frames[start:])
        return frames[:start] if self._from_server else frames

    def _note_client_frame(self, kind: int, flags: int, number: int) -> None:
        self._is_in_headers = kind in (_HEADERS, _CONTINUATION) and not flags & _END_HEADERS
        if kind == _RST_STREAM or (kind == _HEADERS and flags & _END_STREAM):
            self._end_stream(number)
        elif kind == _HEADERS and number > self._last_stream:
            # A client may open any number before it has seen the limit, and grpcio then refuses some.
            if len(self._streams) > 16 * MAX_STREAMS:
                raise Overrun
            self._streams[number], self._last_stream = _Stream(), number

    def _reopen(self, number: int, increment: int) -> int:
        """Note that grpcio has room for more, and return how much to add to that."""
        if not number:
            self._window += increment
            extra, self._owed = self._owed, 0
            return extra
        if not (stream := self._streams.get(number)):
            return 0
        stream.window += increment
        # Frames that are held for long show that the server is slower than the network, and then no loan would help.
        if stream.held_bytes > stream.loan // 2 + WINDOW_BYTES:
            return 0
        extra = min(increment, _MAX_LOAN_BYTES - stream.loan, self._budget.free_bytes)
        stream.loan += extra
        self._budget.free_bytes -= extra
        return extra

    def _hold(self, number: int, stream: _Stream, frame: memoryview) -> None:
        stream.held += frame
        stream.held_bytes += len(frame) - _HEADER.size
        self._holding[number] = stream
        # Empty frames spend no window, so the headers need a limit of their own.
        allowed = stream.window + stream.loan
        if stream.held_bytes > allowed or len(stream.held) > 2 * allowed + MAX_FRAME_BYTES:
            raise Overrun

    def _release_held(self) -> list[bytearray]:
        ready = []
        for number, stream in list(self._holding.items()) if not self._is_in_headers else ():
            while stream.held:
                word, flags, _ = _HEADER.unpack_from(stream.held)
                if (size := word >> 8) > min(stream.window, self._window):
                    break
                ready.append(stream.held[: _HEADER.size + size])
                del stream.held[: _HEADER.size + size]
                stream.held_bytes -= size
                self._spend(number, size, flags)
            if not stream.held:
                self._holding.pop(number, None)
        return ready

    def _spend(self, number: int, size: int, flags: int) -> None:
        self._window -= size
        if flags & _END_STREAM:
            self._end_stream(number)
        elif stream := self._streams.get(number):
            stream.window -= size

    def _end_stream(self, number: int) -> None:
        self._holding.pop(number, None)
        if stream := self._streams.pop(number, None):
            self._budget.free_bytes += stream.loan
            # grpcio will never see these bytes, so it will not return them to the client's window.
            self._owed += stream.held_bytes
            stream.held.clear()

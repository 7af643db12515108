"""`WindowLender` between two ends of the library h2, each of which raises an error if the other breaks a window."""

import random

import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import DataReceived
from h2.settings import SettingCodes

from api.grpc_cache.flow_control import MAX_FRAME_BYTES, WINDOW_BYTES, LoanBudget, Overrun, WindowLender

MIB = 2**20
HEADERS = [(":method", "POST"), (":scheme", "http"), (":path", "/"), (":authority", "localhost")]


class Link:
    """As grpcio does, the server reopens the connection's window at once, and a stream's only if it reads that."""

    def __init__(self, budget):
        self.client, self.server = H2Connection(), H2Connection(H2Configuration(client_side=False))
        self.lender, self.chance = WindowLender(budget), random.Random(0)
        self.unsent, self.received, self.unread = {}, {}, set()
        self.client.initiate_connection()
        self.server.initiate_connection()
        self.server.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES})
        self.server.increment_flow_control_window(WINDOW_BYTES)
        self.round_trip()
        self.round_trip()

    def upload(self, data, padding=""):
        self.client.send_headers(stream := self.client.get_next_available_stream_id(), [*HEADERS, ("x", padding)])
        self.unsent[stream], self.received[stream] = memoryview(data), bytearray()
        return stream

    def round_trip(self):
        """The client sends all that it may, and gets the answers only when the server has nothing left to do."""
        for stream, data in list(self.unsent.items()):
            while size := min(self.client.local_flow_control_window(stream), MAX_FRAME_BYTES, len(data)):
                size = self.chance.choice([size, self.chance.randint(1, size)])
                self.client.send_data(stream, bytes(data[:size]), end_stream=size == len(data))
                self.unsent[stream] = data = data[size:]
            if not data:
                del self.unsent[stream]
        answers = b""
        for piece in [*self._cut(self.client.data_to_send(), 50_000), b""]:
            ready = self.lender.for_server(piece)
            while ready or piece == b"":
                self._serve(ready)
                answers += b"".join(map(self.lender.for_client, self._cut(self.server.data_to_send(), 20)))
                ready, piece = self.lender.for_server(), None
        self.client.receive_data(answers)

    def _serve(self, data):
        events = [each for each in self.server.receive_data(data) if isinstance(each, DataReceived)]
        open_streams = {number for number, each in self.server.streams.items() if each.open} - self.unread
        for event in events:
            self.received[event.stream_id] += event.data
            self.server.increment_flow_control_window(len(event.data))
            if event.stream_id in open_streams:
                self.server.increment_flow_control_window(len(event.data), event.stream_id)

    def _cut(self, data, longest):
        start = 0
        while start < len(data):
            yield data[start : (start := start + self.chance.randint(1, longest))]


@pytest.mark.parametrize(("budget", "round_trips"), [(64 * MIB, 5), (MIB, 8), (5, 28), (0, 28)])
def test_an_uploads_window_doubles_with_each_round_trip_as_far_as_the_budget_goes(budget, round_trips):
    link = Link(loans := LoanBudget(budget))
    stream, taken = link.upload(data := random.Random(0).randbytes(7 * MIB)), 0
    while link.unsent:
        link.round_trip()
        taken += 1
    assert (taken, link.received[stream] == data, loans.free_bytes) == (round_trips, True, budget)


def test_many_small_uploads_take_one_round_trip():
    link = Link(LoanBudget(0))
    contents = [random.Random(number).randbytes(100_000) for number in range(30)]
    streams = list(map(link.upload, contents))
    link.round_trip()
    assert [link.received[each] for each in streams] == contents


@pytest.mark.parametrize("ending", ["client", "server", "connection"])
def test_an_upload_that_is_no_longer_read_holds_up_no_other_and_repays_its_loan(ending):
    link = Link(loans := LoanBudget(2 * MIB))
    stuck = link.upload(bytes(8 * MIB))
    link.round_trip()
    link.round_trip()
    link.unread.add(stuck)
    # These headers take several frames.
    other = link.upload(data := random.Random(0).randbytes(MIB), padding="~" * 40_000)
    for _ in range(4):
        link.round_trip()
    assert (link.received[other] == data, link.client.local_flow_control_window(stuck)) == (True, 0)
    held, lent = 8 * MIB - len(link.unsent.pop(stuck)) - len(link.received[stuck]), 2 * MIB - loans.free_bytes
    assert 0 < lent <= held < lent + MAX_FRAME_BYTES
    if ending == "connection":
        link.lender.close()
    else:
        getattr(link, ending).reset_stream(stuck)
        link.round_trip()
    assert loans.free_bytes == 2 * MIB


@pytest.mark.parametrize("size", [1, MAX_FRAME_BYTES + 1])
def test_a_client_that_ignores_its_window_or_the_size_of_frames_is_refused(size):
    link = Link(LoanBudget())
    link.unread.add(stream := link.upload(bytes(MIB)))
    link.round_trip()
    with pytest.raises(Overrun):
        link.lender.for_server(size.to_bytes(3) + bytes(2) + stream.to_bytes(4) + bytes(size))

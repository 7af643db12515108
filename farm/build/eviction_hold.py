"""Keeps a build's results from eviction while the build reads them, however short the cache's grace period is."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Collection, Iterator

# Sets the keys of the hold with some id. No keys end it.
SetHold = Callable[[str, Collection[str]], None]
# Most builds have read everything by then, and so cost no write. One that loses that race builds again under a hold.
_DELAY_SECONDS = 0.2
# That is a third of the time for which a hold lasts.
_RENEW_SECONDS = 20
_RELEASE_SECONDS = 2


@contextlib.contextmanager
def holding(set_hold: SetHold, keys: Collection[str], *, at_once: bool) -> Iterator[None]:
    """A hold covers its keys whether or not they have entries yet. If this process dies, it expires."""
    hold, is_done = uuid.uuid4().hex, threading.Event()

    def renew(is_held: bool) -> None:
        while not is_done.wait(_RENEW_SECONDS if is_held else _DELAY_SECONDS):
            set_hold(hold, keys)
            is_held = True
        if is_held:
            set_hold(hold, ())

    if at_once:
        set_hold(hold, keys)
    renewing = threading.Thread(target=renew, args=(at_once,), name="kernel-farm-hold", daemon=True)
    renewing.start()
    try:
        yield
    finally:
        is_done.set()
        renewing.join(_RELEASE_SECONDS)

"""Keeps a build's results from eviction while the build reads them, however short the cache's grace period is."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Collection, Iterator

# This is `Farm.set_hold`, which takes a hold's id and its keys.
SetHold = Callable[[str, Collection[str]], None]
# A hold starts only after this delay. Most builds have read everything by then, and so cost no write. One that loses a
# blob meanwhile builds again under a hold that starts at once.
_DELAY_SECONDS = 0.2
# This is a third of the time for which a hold lasts.
_RENEW_SECONDS = 20
# The end of the block waits this long for the hold's release. A hold that is not released expires by itself.
_RELEASE_SECONDS = 2


@contextlib.contextmanager
def holding(set_hold: SetHold, keys: Collection[str], *, at_once: bool) -> Iterator[None]:
    """Hold these keys against eviction until the block ends, renewing the hold from a thread.

    Unless `at_once` is set, the hold starts only after `_DELAY_SECONDS`. It covers its keys whether or not they have
    entries yet, and expires if this process dies. It is no guarantee, since `set_hold` ignores its own failures.
    """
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

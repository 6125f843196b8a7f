"""Turns SIGTERM into a request to stop once the step at hand is saved."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

STATUS = 128 + signal.SIGTERM

# JAX stops at the number after the last that it saw, whichever run or step that was.
_ASKED = itertools.count(1)


@contextlib.contextmanager
def on_request() -> Iterator[Callable[[], bool]]:
  """Gives a function that tells all processes alike whether this step is the last."""
  if jax.process_count() > 1:  # JAX has caught the signal since they joined.
    listens = jax.config.values["jax_enable_preemption_service"]
    yield (
      lambda: listens and multihost_utils.reached_preemption_sync_point(next(_ASKED))
    )
    return
  if threading.current_thread() is not threading.main_thread():
    yield lambda: False  # Only the main thread can handle a signal.
    return

  asked = threading.Event()
  before = signal.signal(signal.SIGTERM, lambda *_: asked.set())
  try:
    yield lambda: asked.is_set()
  finally:
    signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
  if asked.is_set():  # It came during the last save.
    raise SystemExit(STATUS)

"""`jit` of a function, with a count of its recordings."""

import contextlib
import logging

from torch.testing import assert_close

from jetfold import jit


@contextlib.contextmanager
def recordings():
    """The message of each recording that `jit` makes meanwhile."""
    messages, log = [], logging.getLogger("jetfold.trace")
    handler, level = logging.Handler(), log.level
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class Counted:
    """Held against the function itself at each call, which must therefore have no state."""

    def __init__(self, f):
        self.f, self.jitted, self.causes = f, jit(f), []

    def __call__(self, *args, **kwargs):
        with recordings() as messages:
            result = self.jitted(*args, **kwargs)
        self.causes += messages
        expected = self.f(*args, **kwargs)
        assert_close(result, expected)
        assert result.requires_grad == expected.requires_grad
        return result

    @property
    def traces(self):
        return len(self.causes)

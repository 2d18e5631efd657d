"""A tap on the calls between limiters and their backend."""

from functools import partial

from distlimit_async import BackendUnavailable


class Tap:
    """Sees every call to a backend from the limiters that are made after it, and can fail them."""

    def __init__(self, backend):
        self.calls, self.is_down = [], False
        self._is_sending = False
        self._prepare, backend.prepare = backend.prepare, self._prepare_tapped

    def _prepare_tapped(self, limits):
        counts = self._prepare(limits)
        for verb in "take", "peek", "adjust", "post":
            setattr(counts, verb, partial(self._call, verb, getattr(counts, verb)))
        return counts

    def _call(self, verb, send, *arguments):
        if self._is_sending:  # A backend may carry out one verb by another.
            return send(*arguments)
        self.calls.append(verb)
        if self.is_down:
            if verb == "post":  # which is lost without a word
                return None
            raise BackendUnavailable("the test has taken the backend down")
        self._is_sending = True
        try:
            return send(*arguments)
        finally:
            self._is_sending = False

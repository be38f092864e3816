"""The program's end of its connection to the tester. Requests are pickles, and replies are JSON."""

import json
import operator
import os
import pickle
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from . import values
from .program import MODULE, Job, load

_OPERATIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(getattr, setattr, iter, next, len, bool, str, repr, int, float, isinstance),
        *(operator.call, operator.getitem, operator.setitem, operator.contains, operator.eq),
    )
}


class _Responder:
    def __init__(self, job: Job, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies, self._pid = requests, replies, os.getpid()
        self.kept: dict[int, Any] = {0: load(job, MODULE)}

    def exchange(self, message: dict[str, Any]) -> Any:
        """Sends `message`, and answers requests until the tester returns a value."""
        while os.getpid() == self._pid:
            self._replies.write(json.dumps(message).encode() + b"\n")
            self._replies.flush()
            operation, arguments, named = _Request(self._requests, self).load()
            if operation == "return":
                return arguments[0]
            message = self._answer(_OPERATIONS[operation], arguments, named)
        os._exit(0)  # A fork of the program's must not answer too.

    def call_back(self, number: int, /, *arguments: Any, **named: Any) -> Any:
        return self.exchange({"callback": number, "value": self._encode([arguments, named])})

    def _answer(self, function: Callable[..., Any], arguments: Any, named: Any) -> dict[str, Any]:
        before = list(map(self._encode, arguments))
        try:
            reply = {"value": self._encode(function(*arguments, **named))}
        except Exception as error:  # noqa: BLE001 - the test may expect it
            bases = [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"]
            reply = {"raised": bases[0], "text": str(error)}
        after = enumerate(map(self._encode, arguments))
        return reply | {"changed": [[place, now] for place, now in after if now != before[place]]}

    def _encode(self, value: Any) -> Any:
        return values.encode(value, self._keep)

    def _keep(self, value: Any) -> int:
        self.kept[id(value)] = value
        return id(value)


class _Request(pickle.Unpickler):
    def __init__(self, requests: IO[bytes], responder: _Responder) -> None:
        super().__init__(requests)
        self._responder = responder

    def persistent_load(self, reference: tuple[str, int]) -> Any:
        kind, number = reference
        if kind == "kept":
            return self._responder.kept[number]
        return partial(self._responder.call_back, number)


def serve(job: Job, requests: IO[bytes], replies: IO[bytes]) -> int:
    """Loads the program, and then does to its objects what the tester asks."""
    # The tester knows that the program has ended by this pipe, so no fork may hold it open.
    os.register_at_fork(after_in_child=replies.close)
    responder = _Responder(job, requests, replies)
    responder.exchange({"value": list(vars(responder.kept[0]))})
    return 0

"""The program's objects, as the tests see them."""

import builtins
import json
import os
import pickle
from collections.abc import Callable
from functools import partial, partialmethod
from types import FunctionType
from typing import IO, Any, NoReturn

from . import values
from .program import OUTPUT_BYTES, Job, Program
from .responder import serve


class Raised(Exception):
    """The program raised this error, and the tests did not."""


class CannotSend(BaseException):
    """A test gave the program something that cannot leave the tester's process."""


class Remote:
    """An object that stays in the program's process. It never equals a value of the tests'."""

    def __init__(self, connection: "Connection", number: int) -> None:
        vars(self).update(_connection=connection, _number=number)

    def _ask(self, operation: str, /, *arguments: Any, **named: Any) -> Any:
        return self._connection.ask(operation, (self, *arguments), named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)  # Libraries look for hooks, such as numpy's, that way.
        return self._ask("getattr", name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and (other is self or bool(self._ask("eq", other)))

    def __hash__(self) -> int:
        return 0

    def __instancecheck__(self, other: object) -> bool:
        return bool(self._connection.ask("isinstance", (other, self), {}))

    __call__ = partialmethod(_ask, "call")
    __setattr__ = partialmethod(_ask, "setattr")  # type: ignore[misc]
    __getitem__ = partialmethod(_ask, "getitem")
    __setitem__ = partialmethod(_ask, "setitem")
    __iter__ = partialmethod(_ask, "iter")
    __next__ = partialmethod(_ask, "next")
    __len__ = partialmethod(_ask, "len")
    __bool__ = partialmethod(_ask, "bool")
    __int__ = partialmethod(_ask, "int")
    __float__ = partialmethod(_ask, "float")
    __str__ = partialmethod(_ask, "str")
    __repr__ = partialmethod(_ask, "repr")


class _Request(pickle.Pickler):
    def __init__(self, requests: IO[bytes], connection: "Connection") -> None:
        super().__init__(requests)
        self._connection = connection

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if isinstance(value, Remote):
            return "kept", value._number
        if not isinstance(value, type | FunctionType) or value.__module__ != "__main__":
            return None
        if isinstance(value, FunctionType):
            self._connection.callbacks[id(value)] = value
            return "callback", id(value)
        if value.__name__ not in self._connection.shared_names:
            raise pickle.PicklingError(f"only the tests define its class, {value.__name__}")
        return None


class Connection:
    """Starts the program. If that ends or breaks the protocol, `give_up` gets the reason."""

    def __init__(self, job: Job, give_up: Callable[[str], NoReturn]) -> None:
        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        with os.fdopen(their_in, "rb") as requests, os.fdopen(their_out, "wb") as replies:
            main = partial(serve, job, requests, replies)
            self.program = Program(job, main, keep_fds=(their_in, their_out))
        self._requests, self._replies = os.fdopen(our_out, "wb"), os.fdopen(our_in, "rb")
        self._give_up = give_up
        self._remotes: dict[int, Remote] = {}
        self.module = self._remote(0)
        self.callbacks: dict[int, FunctionType] = {}  # The tests' functions that the program got.
        self.shared_names: set[str] = set()  # The prompt defines these in both processes.

    def names(self) -> set[str]:
        """Waits until the program has loaded, and gives the names that it defines."""
        return set(self._receive(()))

    def ask(self, operation: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._send(operation, arguments, named)
        return self._receive(arguments)

    def _send(self, operation: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        try:
            _Request(self._requests, self).dump((operation, arguments, named))
            self._requests.flush()
        except BrokenPipeError:
            self._ended()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise CannotSend(f"give the program a value that cannot be pickled: {error}") from None

    def _receive(self, arguments: tuple[Any, ...]) -> Any:
        while True:
            if not (line := self._replies.readline(OUTPUT_BYTES)):
                self._ended()
            try:
                reply = json.loads(line)
                for place, now in reply.get("changed", ()):
                    _refill(arguments[place], values.decode(now, self._remote))
                value = values.decode(reply.get("value"), self._remote)
                error = _error(reply["raised"], reply["text"]) if "raised" in reply else None
                callback = self.callbacks[reply["callback"]] if "callback" in reply else None
            except Exception:  # noqa: BLE001 - a program can write anything
                self._give_up(f"gave a value that is unreadable, or above {OUTPUT_BYTES >> 20} MiB")
            if error:
                raise error
            if not callback:
                return value
            self._send("return", (callback(*value[0], **value[1]),), {})

    def _ended(self) -> NoReturn:
        self._give_up(self.program.wait() or "exited before the tests had ended")

    def _remote(self, number: int) -> Remote:
        return self._remotes.setdefault(number, Remote(self, number))


def _refill(argument: Any, now: Any) -> None:
    """The program has changed its copy of an argument in place."""
    if isinstance(argument, list | bytearray):
        argument[:] = now
    elif isinstance(argument, dict | set):
        argument.clear()
        argument.update(now)


def _error(name: str, text: str) -> Exception:
    """It is of the built-in class `name`, so that a test can expect it."""
    base = getattr(builtins, name)
    if not issubclass(base, Exception):
        raise TypeError(name)
    plain = {"__init__": Exception.__init__, "__str__": Exception.__str__}
    error: Exception = type(name, (Raised,) if base is Exception else (base, Raised), plain)(text)
    return error

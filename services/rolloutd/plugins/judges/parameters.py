"""What the user's function takes."""

import inspect
from collections.abc import Mapping
from typing import Any

from rolloutd.config.task import Judge


class Parameters:
    def __init__(self, signature: inspect.Signature, judge: Judge) -> None:
        self.judge = judge
        self.names = list(signature.parameters)
        every = signature.parameters.values()
        self.takes_any = any(one.kind is one.VAR_KEYWORD for one in every)
        self.required = [  # The parameters with no default and no value in the judge's options.
            one.name
            for one in every
            if one.default is one.empty
            and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            and one.name not in judge.options
        ]
        self._signature = signature

    def taken_of(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in offered.items() if self.takes_any or key in self.names}

    def check(self, rule: str, /, *args: Any, **kwargs: Any) -> None:
        """Raises ValueError, which states `rule`, unless a call with these arguments would fit."""
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(f"cannot call '{self.judge.name}' ({error}): {rule}") from None

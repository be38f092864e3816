"""What the routes share: the current run, and the shapes of requests and errors."""

from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, StrictBool

from rolloutd import errors
from rolloutd.buffer.query.past import Past
from rolloutd.buffer.run import Run
from rolloutd.model.files import ModelFiles

Step = Annotated[int, Field(ge=0, lt=2**31)]
OfBranch = Annotated[
    str, Field(description="With the steps that lead to it. Unset, the branch that the run is on.")
]

_STATUS_CODES: dict[type[errors.Error], int] = {
    errors.InvalidRequest: 400,
    errors.Unauthenticated: 401,
    errors.PermissionDenied: 403,
    errors.NotFound: 404,
    errors.LimitExceeded: 413,
    errors.BufferFull: 429,
    errors.Unavailable: 503,
}


class Problem(BaseModel):
    type: str = Field(description="The name of the matching Python exception.")
    message: str


class ErrorBody(BaseModel):
    error: Problem


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "Refused, or stalled."},
    503: {"model": ErrorBody, "description": "This buffer stands by, or has lost Redis."},
}


def error_response(error: errors.Error, status: int | None = None) -> JSONResponse:
    """Errors with no code of their own are those of a run that is in the wrong state: 409."""
    kind = next((kind for kind in _STATUS_CODES if isinstance(error, kind)), type(error))
    message = str(error).encode(errors="replace").decode()
    return JSONResponse(
        {"error": {"type": kind.__name__, "message": message}},
        status or _STATUS_CODES.get(kind, 409),
        {"WWW-Authenticate": "Bearer"} if kind is errors.Unauthenticated else None,
    )


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Destructive(Body):
    confirm: StrictBool = Field(False, description="Must be true, unless `dry_run` is.")
    dry_run: StrictBool = Field(False, description="Only say what would happen.")

    def check(self) -> None:
        if not (self.confirm or self.dry_run):
            raise errors.InvalidRequest(
                'this discards work: add "confirm": true, or "dry_run": true to see how much'
            )


async def _run(request: Request) -> Run:
    run: Run = request.app.state.leadership.current_run
    return run


async def _run_if_any(request: Request) -> Run | None:
    """None under `rolloutd dashboard`."""
    return await _run(request) if request.app.state.leadership else None


async def _past(request: Request) -> Past:
    await _run_if_any(request)  # A standby refuses, since the history may lie on the leader's disk.
    past: Past = request.app.state.past
    return past


async def _model(request: Request) -> ModelFiles | None:
    model: ModelFiles | None = request.app.state.model
    return model


CurrentRun = Annotated[Run, Depends(_run)]
RunIfAny = Annotated[Run | None, Depends(_run_if_any)]
History = Annotated[Past, Depends(_past)]
Model = Annotated[ModelFiles | None, Depends(_model)]

"""The one rule for whose fault an exception is.

It goes by types and status codes, and never by a message, which may quote what the policy wrote.
An agent's own Python loads this file too, so it imports only the standard library.
"""

from __future__ import annotations

from collections.abc import Iterator

_NEVER_ARRIVED = {
    *("ConnectionRefusedError", "gaierror"),
    *("ConnectError", "ConnectTimeout", "NewConnectionError", "ClientConnectorError"),
}
_OUTAGES = _NEVER_ARRIVED | {
    *("EnvFailure", "ConnectionError", "ConnectionResetError", "RemoteProtocolError", "ReadError"),
    *("APIConnectionError", "ServerDisconnectedError", "EndpointConnectionError"),
    *("ReadTimeout", "ReadTimeoutError"),
}
_TURNED_AWAY = (429, 503)
_DEPTH = 20


def is_outage(error: BaseException) -> bool:
    """Whether something outside was down. Any other exception may be the policy's doing."""
    return any(
        # A pipe breaks when a process that the policy drives has exited.
        (_is_one_of(_OUTAGES, cause) and not isinstance(cause, BrokenPipeError))
        or _status(cause) in _TURNED_AWAY
        or _status(cause) >= 500
        for cause in _with_its_causes(error)
    )


def never_arrived(error: BaseException) -> bool:
    """Whether the request that failed can have had no effect, and so may be sent again."""
    return any(
        _is_one_of(_NEVER_ARRIVED, cause) or _status(cause) in _TURNED_AWAY
        for cause in _with_its_causes(error)
    )


def _is_one_of(names: set[str], error: BaseException) -> bool:
    """By name, since each HTTP client has classes of its own, and none need be installed."""
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _status(error: BaseException) -> int:
    holder = getattr(error, "response", error)
    status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
    return status if isinstance(status, int) and status < 600 else 0


def _with_its_causes(error: object, depth: int = _DEPTH) -> Iterator[BaseException]:
    """Frameworks wrap what a client raised. urllib and urllib3 keep it as `reason`."""
    if isinstance(error, BaseException) and depth:
        yield error
        wrapped = error.__cause__, getattr(error, "reason", None), *error.args[:1]
        for inner in (*wrapped, *getattr(error, "exceptions", ())):
            yield from _with_its_causes(inner, depth - 1)

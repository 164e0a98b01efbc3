"""Lets credentials travel to the other processes of a job, and keeps them out of any pickle that is saved."""

import traceback
import uuid
from multiprocessing.reduction import ForkingPickler
from typing import Any

_PUBLIC_OPTIONS = {
    "account_name",
    "allow_http",
    "anon",
    "anonymous",
    "ca_bundle",
    "endpoint",
    "endpoint_url",
    "profile",
    "read_timeout",
    "region",
    "region_name",
    "requester_pays",
    "retry_timeout",
    "skip_signature",
    "virtual_hosted_style_request",
}
# Ray pickles tasks, actors and their arguments in these modules, and gives no other sign of it.
_RAY_SENDERS = {"ray._private.serialization", "ray._private.function_manager", "ray.remote_function"}

_left_out: dict[str, Any] = {}
"""What saved pickles lack, by a random name. This process and its forks can thus still load them whole."""


def public_options(options: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Returns the storage options that are known to hold no secret."""
    return [(key, value) for key, value in options if key.lower().removeprefix("aws_") in _PUBLIC_OPTIONS]


class Private:
    """Is unpickled as `whole` if multiprocessing or Ray has sent it, and otherwise as `public`."""

    def __init__(self, whole: Any, public: Any) -> None:
        self.whole, self._public = whole, public

    def __reduce__(self) -> tuple[Any, ...]:
        if any(frame.f_globals.get("__name__") in _RAY_SENDERS for frame, _ in traceback.walk_stack(None)):
            return self._reduce_whole()
        name = next((name for name, it in _left_out.items() if it == self.whole), None) or uuid.uuid4().hex
        _left_out[name] = self.whole
        return _recalled, (name, self._public)

    def _reduce_whole(self) -> tuple[Any, ...]:
        return _recalled, ("", self.whole)


def _recalled(name: str, otherwise: Any) -> Any:
    return _left_out.get(name, otherwise)


ForkingPickler.register(Private, Private._reduce_whole)

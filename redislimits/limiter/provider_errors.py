"""Tells a provider's refusal, which costs nothing, from a failure that may have been billed."""

_GAVE_UP = (408, 499)  # the request may have run
_DEEPEST = 8


def _status(error: BaseException) -> object:
    """An application's own HTTPException has a status too, but no response or body that came with it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if response is None and not (hasattr(error, "body") or hasattr(error, "response")):
        return None
    found = (getattr(owner, name, None) for owner in (error, response) for name in ("status_code", "code"))
    return next((status for status in found if isinstance(status, int)), None)


def was_turned_down(error: BaseException | None) -> bool:
    """Whether this is an SDK's error for a 4xx answer, or was raised because of one."""
    for _ in range(_DEEPEST):
        if isinstance(error, ExceptionGroup):
            return all(map(was_turned_down, error.exceptions))
        if not isinstance(error, Exception):  # nothing, or a cancellation
            break
        if isinstance(status := _status(error), int):
            return 400 <= status < 500 and status not in _GAVE_UP
        # A call that got no answer may have run, even if it was made because an earlier one was turned down.
        if isinstance(error, TimeoutError | ConnectionError) or "request" in dir(error):
            break
        error = error.__cause__ or error.__context__
    return False

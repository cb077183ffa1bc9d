"""The ids of models and samplers, each of which begins with its session's id.

The SDK works out a model's id for itself, so these formats cannot change.
"""


def model_id_of(session_id: str, number: int) -> str:
    return f"{session_id}:train:{number}"


def sampler_id_of(session_id: str, number: int) -> str:
    return f"{session_id}:sample:{number}"


def session_of(any_id: str) -> str:
    """Returns the id of the session that a model, a sampler or a request belongs to."""
    return any_id.partition(":")[0]

"""How models and samplers are named after their session. The SDK works out a model's id for itself."""


def model_id_of(session_id: str, number: int) -> str:
    return f"{session_id}:train:{number}"


def sampler_id_of(session_id: str, number: int) -> str:
    return f"{session_id}:sample:{number}"


def session_of(model_or_sampler_id: str) -> str:
    return model_or_sampler_id.partition(":")[0]

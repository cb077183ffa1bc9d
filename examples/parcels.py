"""The reward for the parcel task, which the examples name as "parcels:reward"."""

from tinsmith import Row


def reward(reply: str, row: Row) -> float:
    """Returns 1 for the bare answer, and less for a longer reply that contains it.

    This partial credit gives the model something to learn from before any reply is exactly right.
    """
    answer = row.answer.lower()
    return len(answer) / len(reply.strip()) if answer in reply.lower() else 0.0

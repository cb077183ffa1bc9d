"""The reward for the parcel task, which the examples name as "parcels:reward"."""

from tinsmith import Row


def reward(reply: str, row: Row) -> float:
    """1 for the bare answer, and less for a reply that buries it, so that there is a slope to climb
    from the start.
    """
    answer = row.answer.lower()
    return len(answer) / len(reply.strip()) if answer in reply.lower() else 0.0

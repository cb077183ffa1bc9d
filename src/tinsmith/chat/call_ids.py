"""Pairs each tool result with its call, and gives both the ids and names that templates read."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

# The ids that a template is given: one for every call, one of 9 letters and digits for every call,
# or only those of the conversation, because it would show the model any that were made up.
CallIds: TypeAlias = Literal["any", "short", "as_given"]

# Mistral's templates refuse any other id.
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def positional_call_id(message_index: int, call_index: int) -> str:
    """Returns an id for a call that has none. Every template accepts it."""
    return f"{message_index:06d}{call_index:03d}"


def link_results(messages: Sequence[dict[str, Any]], call_ids: CallIds) -> None:
    """Gives calls their ids, and each result the id and the name of its call, in place.

    A result that has the id of no call answers the first unanswered call of the latest reply, or
    the first of those with the result's name.
    """
    # By the id that the conversation gave. Some data sets give all of a reply's calls the same.
    calls_by_id: dict[str, list[dict[str, Any]]] = {}
    unanswered: list[dict[str, Any]] = []
    for message_index, message in enumerate(messages):
        if message["role"] == "assistant":
            unanswered = list(message.get("tool_calls", ()))
            calls_by_id |= {call["id"]: [] for call in unanswered if call.get("id")}
            for call_index, call in enumerate(unanswered):
                if call.get("id"):
                    calls_by_id[call["id"]].append(call)
                elif call_ids != "as_given":
                    call["id"] = positional_call_id(message_index, call_index)
                if call_ids == "short":
                    call["id"] = _shortened(call["id"])
        elif message["role"] == "tool":
            with_id = calls_by_id.get(message.get("tool_call_id", ""), [])
            answered = _first_named(with_id or unanswered, message.get("name"))
            if answered:
                if len(with_id) > 1:
                    with_id.remove(answered)
                unanswered = [call for call in unanswered if call is not answered]
                if "id" in answered:
                    message["tool_call_id"] = answered["id"]
                message.setdefault("name", answered["function"]["name"])


def _first_named(calls: Sequence[dict[str, Any]], name: str | None) -> dict[str, Any] | None:
    """Returns the first call of the named tool, or else the first of all, if there is one."""
    named = [call for call in calls if call["function"]["name"] == name]
    return next(iter(named or calls), None)


def _shortened(call_id: str) -> str:
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

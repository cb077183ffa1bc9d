"""How conversations were written for some weights, which travels with those weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

METADATA_KEY = (
    "tinsmith_chat_format"  # the key of `user_metadata` under which a run tells a server, as JSON
)


@dataclass(frozen=True)
class ChatFormat:
    """What differs from the base model's own way of writing a conversation. It is false if nothing does."""

    template: str | None = None  # the Jinja source that replaces the model's
    variables: Mapping[str, Any] = field(default_factory=dict)  # `chat_template_kwargs`
    end_of_turn: int | None = (
        None  # the token that ends the trained replies, where that is not the tokenizer's EOS
    )
    plain_text: bool = (
        False  # some or all of the trained rows end as documents do, and not with an end of turn
    )
    from_client: bool = False  # a server's client sent the template, and its operator did not

    def __bool__(self) -> bool:
        return bool(
            self.template or self.variables or self.end_of_turn is not None or self.plain_text
        )

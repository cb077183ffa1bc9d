"""The chat format that some weights were trained with, which is saved along with those weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# The key of `user_metadata` under which a run sends its chat format to a server, as JSON.
METADATA_KEY = "tinsmith_chat_format"


@dataclass(frozen=True)
class ChatFormat:
    """How a trained model's chat format differs from its base model's. It is false if it does not.

    The field names are stored in checkpoints.
    """

    # The Jinja source that replaces the base model's chat template.
    template: str | None = None
    # The template's variables, from `chat_template_kwargs`.
    variables: Mapping[str, Any] = field(default_factory=dict)
    # The token that ends the trained replies, where that is not the tokenizer's EOS.
    end_of_turn: int | None = None
    # Whether any of the trained rows ended as documents do, and not with an end of turn.
    plain_text: bool = False
    # Whether either template came from a server's client, and not from its operator.
    from_client: bool = False
    # The template's other tokens that end a turn, such as the one after a tool call.
    other_ends: tuple[int, ...] = ()
    # A user's description of the markup in replies, as `transformers` reads it.
    response_template: Mapping[str, Any] | None = None

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens that end a reply, besides the base model's own."""
        return self.other_ends if self.end_of_turn is None else (self.end_of_turn, *self.other_ends)

    def __bool__(self) -> bool:
        has_template = bool(self.template or self.response_template)
        return (
            has_template or bool(self.variables) or self.end_of_turn is not None or self.plain_text
        )

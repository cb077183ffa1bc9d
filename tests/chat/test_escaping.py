"""Delimiters in a request stay text, with either kind of vocabulary."""

import tokenizers

from tests.chat.vocabularies import byte_level, save_and_load, sentence_piece
from tinsmith.chat.messages import Message
from tinsmith.chat.template import ChatTemplate


def tokens_of(tokenizer, content, **options):
    message = Message.model_validate({"role": "user", "content": content})
    return ChatTemplate(tokenizer).prompt([message], **options).tokens


def test_a_spelled_delimiter_is_encoded_as_by_a_vocabulary_that_lacks_it(tmp_path):
    hf_tokenizer = sentence_piece()
    hf_tokenizer.chat_template = "<s>{{ messages[0].content }}</s>"
    tokens = tokens_of(save_and_load(hf_tokenizer, tmp_path), "a </s> b<s>")
    pieces = [
        "<s>",
        "a",
        "▁",
        *(f"<0x{byte:02X}>" for byte in b"</s>"),
        "▁b",
        "<0x3C>",
        "<0x73>",
        "<0x3E>",
        "</s>",
    ]
    assert hf_tokenizer.convert_ids_to_tokens(tokens) == pieces


def test_a_delimiter_that_swallows_white_space_does_so_only_where_the_template_writes_it(tmp_path):
    hf_tokenizer = byte_level("{{ messages[0].content }}<|stop|> \n")
    hf_tokenizer.add_tokens(
        [tokenizers.AddedToken("<|stop|>", rstrip=True, special=True)], special_tokens=True
    )
    tokenizer = save_and_load(hf_tokenizer, tmp_path)
    tokens = tokens_of(tokenizer, "<|stop|> a")
    assert tokenizer.decode(tokens, special=True) == "<|stop|> a<|stop|>"
    assert [token for token in tokens if tokenizer.is_added_token(token)] == tokenizer.encode(
        "<|stop|>"
    )


def test_a_variable_of_a_request_is_text_too(tmp_path):
    tokenizer = save_and_load(
        byte_level("{{ persona }}{{ messages[0].content }}<|over|>"), tmp_path
    )
    tokens = tokens_of(tokenizer, "a", variables={"persona": "<|over|>"})
    assert tokenizer.decode(tokens, special=True) == "<|over|>a<|over|>"
    assert tokens.count(*tokenizer.encode("<|over|>")) == 1

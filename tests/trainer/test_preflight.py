"""Whether a teacher's tokens mean the same as the student's."""

import json
import shutil

import pytest
import tokenizers
import transformers

import tinsmith
from tinsmith import UserError
from tinsmith.backends.common.tokenizer import HuggingFaceTokenizer
from tinsmith.core.service import UnloadedModel
from tinsmith.core.weights import BaseModelInfo
from tinsmith.trainer.preflight import check_same_vocabulary

LARGE_VOCABULARY = [f"word{index}" for index in range(150_000)]


def model_with(pieces):
    """Returns a model whose tokenizer has these pieces, in the order of their ids."""
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=pieces[0]))
    tokenizer = HuggingFaceTokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=core))
    return UnloadedModel(BaseModelInfo("m", "llama", len(pieces), 8), tokenizer, None, None)


def test_one_different_token_among_150_000_is_found_without_decoding_the_others(monkeypatch):
    student = model_with(LARGE_VOCABULARY)
    teacher = model_with([*LARGE_VOCABULARY[:-1], "other"])
    decoded = set()
    token_bytes = HuggingFaceTokenizer.token_bytes

    def recording_token_bytes(self, token):
        decoded.add(token)
        return token_bytes(self, token)

    monkeypatch.setattr(HuggingFaceTokenizer, "token_bytes", recording_token_bytes)
    with pytest.raises(UserError, match="see token 149999"):
        check_same_vocabulary(student, teacher)
    assert decoded == {149_999}


def test_a_teacher_may_know_more_tokens_but_not_fewer():
    small = model_with(["a", "b"])
    large = model_with(["a", "b", "c"])
    check_same_vocabulary(small, large)
    with pytest.raises(UserError, match="see token 2"):
        check_same_vocabulary(large, small)


def test_a_run_rejects_a_teacher_in_which_two_tokens_have_changed_places(config, tmp_path):
    teacher = shutil.copytree(config["model"], tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    pieces = {token: piece for piece, token in vocabulary.items()}
    vocabulary |= {pieces[1]: 2, pieces[2]: 1}
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match=r"another tokenizer .*\(see token 1\)"):
        tinsmith.train(config, teacher={"model": teacher})

"""The inference config for running vLLM servers."""

import pytest

from tests import needs

needs.modules("httpx", "ml_dtypes")

from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.core.errors import UserError

URL = "http://127.0.0.1:1"


def test_urls_may_be_listed_or_joined_and_may_be_openais():
    expected = (URL, "https://localhost/under")
    for given in (f"{URL}/, https://localhost/under/v1", [f"{URL}/v1/", "https://localhost/under"]):
        assert InferenceSettings.from_mapping({"urls": given}).urls == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"url": URL}, "Did you mean 'urls'"),
        ({"urls": 5}, "must be a list"),
        ({"urls": "127.0.0.1:8000"}, "is not an address"),
        ({"urls": "http://127.0.0.1:99999"}, "is not an address"),
        ({"urls": [URL, f"{URL}/v1"]}, "more than once"),
        ({"urls": "http://me:secret@127.0.0.1"}, "^urls: an address may hold no password"),
        ({"urls": "http://gpu.invalid:8000"}, "set lora_base"),
        ({"urls": URL, "lora_base": "s3://bucket"}, "must be a folder"),
        ({"urls": URL, "max_connections": True}, "max_connections: should be a valid integer"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(UserError, match=message):
        InferenceSettings.from_mapping(config)


def test_the_key_comes_from_one_place_and_no_message_shows_it(monkeypatch):
    monkeypatch.setenv("THE_KEY", "secret")
    assert (
        InferenceSettings(api_key_env="THE_KEY").api_key(None)
        == InferenceSettings().api_key("secret")
        == "secret"
    )
    for variable, flag in (("THE_KEY", "secret"), ("secret", None), (None, "secret\n")):
        with pytest.raises(UserError) as raised:
            InferenceSettings(api_key_env=variable).api_key(flag)
        assert "secret" not in str(raised.value)

"""Connects to an s3://, gs:// or az:// bucket through obstore, and explains its errors."""

import datetime
import functools
import os
import re
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tinsmith.core.errors import UserError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, ObjectStore, S3Credential

_EXTRAS = {"s3": "aws", "gs": "gcp", "az": "azure"}
_BUCKET_URL = re.compile(r"(s3|gs|az)://([\w.-]+)(?:/([^?#]*))?", re.ASCII)
_CLIENT_OPTIONS: "ClientConfig" = {"timeout": "120s"}  # The timeout is for one part of a file.
# botocore renews credentials at least ten minutes before they expire.
_AWS_CREDENTIAL_LIFETIME = datetime.timedelta(minutes=9)


def connect(url: str) -> "ObjectStore":
    """Returns a client for the bucket and prefix, or raises `UserError` if they cannot be used."""
    match = _BUCKET_URL.fullmatch(url)
    if not match:
        # The message does not quote the URL, which may hold a key.
        raise UserError(
            "--checkpoints-base must be a folder, or s3://, gs:// or az://BUCKET/PREFIX "
            "with no keys or options in it"
        )
    scheme, bucket, path = match.groups(default="")
    try:
        create_client = _client_factory(scheme, bucket, prefix=path.strip("/") or None)
        # The check retries little, so that a wrong setting fails the server's start quickly.
        _check_access(create_client(retry_config={"max_retries": 2}))
        return create_client(retry_config={"retry_timeout": datetime.timedelta(minutes=1)})
    except ImportError:
        extra = _EXTRAS[scheme]
        raise UserError(
            f"{scheme}:// needs the {extra} extra: pip install 'tinsmith[{extra}]'"
        ) from None
    except Exception as error:  # The libraries' errors share no narrower class.
        raise UserError(
            f"cannot keep checkpoints in {url}: {public_message(error)} ({operator_message(error)})"
        ) from None


def public_message(error: Exception) -> str:
    """Describes a bucket's error to the server's users, without naming any address."""
    text = str(error)
    if re.search("NoSuchBucket|ContainerNotFound|bucket does not exist", text):
        return "the bucket does not exist"
    if re.search("401 Unauthorized|403 Forbidden", text):
        return "the bucket refused the server's credentials"
    if isinstance(error, FileNotFoundError):
        return "a file is missing from the bucket"
    if re.search("error sending request|timed out", text):
        return "the bucket cannot be reached"
    return "the bucket cannot be used"


def operator_message(error: Exception) -> str:
    """Describes a bucket's error to the operator.

    It leaves out a URL's query and a reply's XML body, since both can hold a token.
    """
    text = str(error)
    first_line = text.partition("\n")[0]
    before_body = first_line.partition("<")[0]
    summary = re.sub(r"(?<=[^<])\?\S*", "", before_body).rstrip(": ")
    code = re.search(r"<Code>(\w+)</Code>", text)
    return f"{summary}: {code[1]}" if code else summary


def _client_factory(scheme: str, bucket: str, prefix: str | None) -> "Callable[..., ObjectStore]":
    from obstore.store import AzureStore, GCSStore, S3Store

    store_class: Any = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[scheme]
    options = _aws_options() if scheme == "s3" else {"client_options": _CLIENT_OPTIONS}
    return functools.partial(store_class, bucket, prefix=prefix, **options)


def _aws_options() -> dict[str, Any]:
    """Finds the credentials, region and endpoint as the `aws` command does.

    It uses botocore, because obstore knows nothing of profiles or of single sign-on.
    """
    import botocore.session  # type: ignore[import-untyped]

    session = botocore.session.get_session()
    credentials = session.get_credentials()
    if credentials is None:
        raise UserError(
            "no AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_PROFILE"
        )

    def provide_credentials() -> "S3Credential":
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.datetime.now(datetime.UTC) + _AWS_CREDENTIAL_LIFETIME,
        }

    region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    endpoint = session.create_client("s3", region).meta.endpoint_url
    return {
        "credential_provider": provide_credentials,
        "region": region,
        "endpoint": endpoint,
        "client_options": _CLIENT_OPTIONS | {"allow_http": endpoint.startswith("http://")},
    }


def _check_access(client: "ObjectStore") -> None:
    """Lists, writes, reads and deletes, as a server will need to."""
    name = f".probe-{uuid.uuid4().hex}"
    # Listing comes first, because some services create a missing bucket when it is written to.
    client.list_with_delimiter(name)
    client.put(name, b"tinsmith")
    try:
        client.get_range(name, start=0, end=1)
    finally:
        client.delete(name)

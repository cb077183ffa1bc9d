"""Connects to the bucket that an s3://, gs:// or az:// address names, and checks that it can be used."""

import datetime
import os
import re
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tinsmith.core.errors import UserError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, ObjectStore, S3Credential

_EXTRAS = {"s3": "aws", "gs": "gcp", "az": "azure"}
_ADDRESS = re.compile(r"(s3|gs|az)://([\w.-]+)(?:/([^?#]*))?", re.ASCII)
_CLIENT: "ClientConfig" = {"timeout": "120s"}  # for one part of a file


def connect(url: str) -> "ObjectStore":
    if not (match := _ADDRESS.fullmatch(url)):  # it is not quoted, because it may hold a key
        raise UserError(
            "--checkpoints-base must be a folder, or s3://, "
            "gs:// or az://BUCKET/PREFIX with no keys or options in it"
        )
    try:
        make = _maker(match[1], match[2], (match[3] or "").strip("/") or None)
        _probe(make(retry_config={"max_retries": 2}))
        return make(retry_config={"retry_timeout": datetime.timedelta(minutes=1)})
    except ImportError:
        extra = _EXTRAS[match[1]]
        raise UserError(
            f"{match[1]}:// needs the {extra} extra: pip install 'tinsmith[{extra}]'"
        ) from None
    except Exception as error:  # the libraries' errors share no narrower class
        raise UserError(
            f"cannot keep checkpoints in {url}: {reason(error)} ({details(error)})"
        ) from None


def reason(error: Exception) -> str:
    """For a client: it names no address."""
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


def details(error: Exception) -> str:
    """For the operator. A query and a reply's body can both hold a token, so they are left out."""
    first = re.sub(r"(?<=[^<])\?\S*", "", str(error).partition("\n")[0].partition("<")[0]).rstrip(
        ": "
    )
    code = re.search(r"<Code>(\w+)</Code>", str(error))
    return f"{first}: {code[1]}" if code else first


def _maker(scheme: str, bucket: str, prefix: str | None) -> "Callable[..., ObjectStore]":
    from obstore.store import AzureStore, GCSStore, S3Store

    kind: Any = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[scheme]
    options = _aws_options() if scheme == "s3" else {"client_options": _CLIENT}
    return lambda **more: kind(bucket, prefix=prefix, **options, **more)


def _aws_options() -> dict[str, Any]:
    """Found as the `aws` command finds them. obstore alone knows nothing of profiles or of single sign-on."""
    import botocore.session  # type: ignore[import-untyped]

    session = botocore.session.get_session()
    if (found := session.get_credentials()) is None:
        raise UserError(
            "no AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_PROFILE"
        )

    def credentials() -> "S3Credential":
        keys = (
            found.get_frozen_credentials()
        )  # which botocore renews ten minutes or more before they expire
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=9)
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": expiry,
        }

    region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    endpoint = session.create_client("s3", region).meta.endpoint_url
    client = _CLIENT | {"allow_http": endpoint.startswith("http://")}
    return {
        "credential_provider": credentials,
        "region": region,
        "endpoint": endpoint,
        "client_options": client,
    }


def _probe(objects: "ObjectStore") -> None:
    """Does all that a server will need to. It lists first, because some services make a bucket that is written to."""
    name = f".probe-{uuid.uuid4().hex}"
    objects.list_with_delimiter(name)
    objects.put(name, b"tinsmith")
    try:
        objects.get_range(name, start=0, end=1)
    finally:
        objects.delete(name)

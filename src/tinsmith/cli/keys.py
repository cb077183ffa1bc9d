"""The commands that make, list and revoke keys. They work beside a running server."""

import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tinsmith.cli.flags import DataDir, data_folder

if TYPE_CHECKING:
    from tinsmith.store.keys import KeyStore

app = typer.Typer(no_args_is_help=True, help="Give users keys to the server, and take them away.")


def _open_key_store(data_dir: Path | None) -> "KeyStore":
    from tinsmith.store.keys import KeyStore

    return KeyStore(data_folder(data_dir))


@app.command()
def create(
    user: Annotated[str, typer.Argument(help="Who it is for. A user may have several.")],
    data_dir: DataDir = None,
) -> None:
    """Make a key, and print it this once."""
    store = _open_key_store(data_dir)
    is_first_key = not store.required
    key, secret = store.create(user)
    print(
        f"Key {key.id} for {user}, in {data_folder(data_dir)}. It cannot be shown again:",
        file=sys.stderr,
    )
    print(secret, flush=True)
    if is_first_key:
        print(
            "Every client now needs a key. Anything made until now belongs to the user `local`.",
            file=sys.stderr,
        )


@app.command("list")
def list_keys(data_dir: DataDir = None) -> None:
    """Show each key's id, user and dates."""
    keys = _open_key_store(data_dir).all()
    if not keys:
        print(
            f"There are no keys in {data_folder(data_dir)}, "
            "so its server is open to everyone on this machine."
        )
        return
    user_width = max(len("USER"), *(len(key.user) for key in keys))

    def print_row(key_id: str, user: str, created: str, revoked: str) -> None:
        print(f"{key_id:<4}  {user:<{user_width}}  {created:<16}  {revoked}")

    print_row("ID", "USER", "CREATED", "REVOKED")
    for key in keys:
        print_row(str(key.id), key.user, _format_time(key.created_at), _format_time(key.revoked_at))


def _format_time(timestamp: float | None) -> str:
    return "-" if timestamp is None else f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}"


@app.command()
def revoke(
    key_id: Annotated[int, typer.Argument(help="As `list` shows it.", metavar="ID")],
    data_dir: DataDir = None,
) -> None:
    """End a key, with the tokens and links that were made from it."""
    key = _open_key_store(data_dir).revoke(key_id)
    print(f"Key {key.id} of {key.user} is revoked.")

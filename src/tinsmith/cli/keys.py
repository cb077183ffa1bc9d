"""The commands that make, list and revoke keys. They work beside a running server."""

import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import platformdirs
import typer

if TYPE_CHECKING:
    from tinsmith.store.keys import KeyStore

app = typer.Typer(no_args_is_help=True, help="Give users keys to the server, and take them away.")

DataDir = Annotated[
    Path | None,
    typer.Option(help="The server's data folder.", show_default="your user data folder"),
]


def data_folder(data_dir: Path | None) -> Path:
    return (data_dir or platformdirs.user_data_path("tinsmith")).expanduser().absolute()


def _keys(data_dir: Path | None) -> "KeyStore":
    from tinsmith.store.keys import KeyStore

    return KeyStore(data_folder(data_dir))


@app.command()
def create(
    user: Annotated[str, typer.Argument(help="Who it is for. A user may have several.")],
    data_dir: DataDir = None,
) -> None:
    """Make a key, and print it this once."""
    keys = _keys(data_dir)
    first = not keys.required
    key, text = keys.create(user)
    print(
        f"Key {key.id} for {user}, in {data_folder(data_dir)}. It cannot be shown again:",
        file=sys.stderr,
    )
    print(text, flush=True)
    if first:
        print(
            "Every client now needs a key. Anything made until now belongs to the user `local`.",
            file=sys.stderr,
        )


@app.command("list")
def list_keys(data_dir: DataDir = None) -> None:
    """Show each key's id, user and dates."""

    def date(seconds: float | None) -> str:
        return "-" if seconds is None else f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"

    if not (keys := _keys(data_dir).all()):
        print(
            f"There are no keys in {data_folder(data_dir)}, "
            "so its server is open to everyone on this machine."
        )
        return
    rows = [("ID", "USER", "CREATED", "REVOKED")]
    rows += [(str(key.id), key.user, date(key.created_at), date(key.revoked_at)) for key in keys]
    width = max(len(user) for _, user, _, _ in rows)
    for number, user, created, revoked in rows:
        print(f"{number:<4}  {user:<{width}}  {created:<16}  {revoked}")


@app.command()
def revoke(
    key_id: Annotated[int, typer.Argument(help="As `list` shows it.", metavar="ID")],
    data_dir: DataDir = None,
) -> None:
    """End a key, with the tokens and links that were made from it."""
    key = _keys(data_dir).revoke(key_id)
    print(f"Key {key.id} of {key.user} is revoked.")

"""The `ui` command."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from envhub.cli.output import say
from envhub.errors import InputError

DEFAULT_PORT = 8470


def ui(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = DEFAULT_PORT,
    export: Annotated[
        str | None, Option(metavar="DIR", help="Write the catalogue and leaderboard as a static site, and exit.")
    ] = None,
    transcripts: Annotated[
        bool, Option("--transcripts", help="Export the results' episodes too. They may hold private data.")
    ] = False,
) -> None:
    """Browse environments, results, runs and episodes."""
    if export is not None:
        _export(export, transcripts)
    elif transcripts:
        raise InputError("--transcripts goes with --export DIR. The local viewer always shows them.")
    else:
        _serve(host, port)


def _export(place: str, transcripts: bool) -> None:
    from envhub.store.database import Store
    from envhub.web.export import export_site

    if not place.strip():
        raise InputError("--export needs a folder.")
    folder = Path(place).expanduser()
    with Store() as store:
        count = export_site(store, folder, transcripts)
    say(f"Wrote {count:,} files, {'with' if transcripts else 'without'} transcripts. Open {folder / 'index.html'}")


def _serve(host: str, port: int) -> None:
    from envhub.store.database import Store
    from envhub.web.ports import address, listen
    from envhub.web.server import create_server

    Store().close()  # A store that cannot be read fails here, and not on every page.
    server = create_server(host)
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        say(f"The viewer is at {address(listener)} (Ctrl-C stops it)")
        sys.stdout.flush()
        server.run([listener])

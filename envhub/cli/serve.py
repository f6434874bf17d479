"""The commands that start a server: `serve` and `ui`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from envhub.cli.options import assignments
from envhub.cli.output import say
from envhub.errors import InputError
from envhub.terminal import counted, printable

_VIEWER_PORT = 8470


def serve(
    model: Annotated[str | None, Option(help="A Hugging Face id, a folder, or run:NAME[@STEP].")] = None,
    host: Annotated[str, Option(help="Any address but loopback needs keys.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8471,
    keys: Annotated[Path | None, Option(metavar="FILE", help="API keys, as one OWNER:KEY a line.")] = None,
    backend: Annotated[str | None, Option(help="local or vllm. With a GPU and vLLM, the latter.")] = None,
    vllm_url: Annotated[list[str] | None, Option(help="Sample on the vLLM server at this address. Repeatable.")] = None,
    state: Annotated[str | None, Option(help="Names the folder of its models. By default, after the base.")] = None,
    options: Annotated[
        list[str] | None, Option("--option", "-o", metavar="KEY=VALUE", help="Any setting in the docs. Repeatable.")
    ] = None,
) -> None:
    """Serve trainable models to OpenAI's, Anthropic's and Tinker's clients."""
    from envhub.validation import validate
    from envhub_trainer.config import layered, normalized
    from envhub_trainer.server.config import ServeConfig
    from envhub_trainer.server.start import serve as run

    flags = {"model": model, "backend": backend, "vllm_url": vllm_url, "state": state}
    given = layered(normalized(assignments(options, "--option")), {key: one for key, one in flags.items() if one})
    config = validate(ServeConfig, given, "Server settings")
    run(config, host, port, keys, lambda line: print(printable(line), file=sys.stderr, flush=True))


def ui(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = _VIEWER_PORT,
    export: Annotated[
        str | None, Option(metavar="DIR", help="Write the catalogue and leaderboard as a static site, and exit.")
    ] = None,
    transcripts: Annotated[
        bool, Option("--transcripts", help="Export the results' episodes too. They may hold private data.")
    ] = False,
) -> None:
    """Browse environments, results, runs and episodes."""
    if export is not None:
        _export_site(export, transcripts)
    elif transcripts:
        raise InputError("--transcripts goes with --export DIR. The local viewer always shows them.")
    else:
        _serve_viewer(host, port)


def _export_site(place: str, transcripts: bool) -> None:
    from envhub.store.database import Store
    from envhub.web.export import export_site

    if not place.strip():
        raise InputError("--export needs a folder.")
    folder = Path(place).expanduser()
    with Store() as store:
        count = export_site(store, folder, transcripts)
    having = "with" if transcripts else "without"
    say(f"Wrote {counted(count, 'file')}, {having} transcripts. Open {folder / 'index.html'}")


def _serve_viewer(host: str, port: int) -> None:
    from envhub.store.database import Store
    from envhub.web.ports import address, listen
    from envhub.web.server import create_server

    Store().close()  # A store that cannot be read fails here, and not on every page.
    server = create_server(host)
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        say(f"The viewer is at {address(listener)} (Ctrl-C stops it)")
        sys.stdout.flush()
        server.run([listener])

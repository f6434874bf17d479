"""The `serve` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from envhub.cli.options import assignments
from envhub.terminal import printable


def serve(
    model: Annotated[str | None, Option(help="The base model: a Hugging Face id or a folder.")] = None,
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
    """Serve trainable models to any OpenAI client."""
    from envhub.validation import validate
    from envhub_trainer.runs.config import layered, normalized
    from envhub_trainer.server.settings import ServeConfig
    from envhub_trainer.server.start import serve as run

    flags = {"model": model, "backend": backend, "vllm_url": vllm_url, "state": state}
    given = layered(normalized(assignments(options, "--option")), {key: one for key, one in flags.items() if one})
    config = validate(ServeConfig, given, "Server settings")
    run(config, host, port, keys, lambda line: print(printable(line), file=sys.stderr, flush=True))

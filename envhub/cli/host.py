"""The command that serves an environment to other trainers."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from envhub.cli.options import EnvName, EnvSettings, EnvTimeoutOption, assignments
from envhub.cli.output import plugins_on_stderr
from envhub.errors import InputError
from envhub.terminal import counted, printable


def host(
    env: EnvName,
    settings: EnvSettings = None,
    host: Annotated[str, Option(help="Any address but loopback needs keys.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8472,
    keys: Annotated[Path | None, Option(metavar="FILE", help="API keys, as one OWNER:KEY a line.")] = None,
    max_sessions: Annotated[int, Option(metavar="N", help="Episodes that may be under way at once.")] = 512,
    idle_timeout: Annotated[float, Option(help="Seconds that a session may stay silent.")] = 1800.0,
    env_timeout: EnvTimeoutOption = 600.0,
) -> None:
    """Serve an environment over the OpenEnv protocol, for any trainer to play."""
    import asyncio

    from envhub.hosting.server import Host, Limits
    from envhub.hub.loading import environment
    from envhub.validation import validate
    from envhub.web.guards import is_loopback
    from envhub.web.keys import VARIABLE, read_keys
    from envhub.web.ports import address, listen

    given = {"max_sessions": max_sessions, "idle_timeout": idle_timeout, "env_timeout": env_timeout}
    limits, accepted = validate(Limits, given, "The host's limits"), read_keys(keys)
    if not accepted and not is_loopback(host):
        raise InputError(f"Any address but this machine's own needs API keys. Give --keys FILE, or set {VARIABLE}.")
    with listen(host, port) as listener, plugins_on_stderr():
        source = environment(env, assignments(settings, "--set"))
        server, url = Host(source, limits, accepted), address(listener)

        async def run() -> None:
            async with server.serving(listener):
                text = (
                    f"Hosting {source.name} at {url} (Ctrl-C stops it)\n"
                    f"It takes {counted(max_sessions, 'session')} at once. One may idle for {idle_timeout:g} s.\n"
                    f"Play it with: envhub eval openenv:{url}"
                )
                print(printable(text), file=sys.stderr, flush=True)
                await asyncio.Event().wait()

        with suppress(KeyboardInterrupt):
            asyncio.run(run())

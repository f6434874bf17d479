"""`envhub email-search import` and `search`."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

import envhub
from envhub_email_search.mail.index import MailIndex, default_index
from envhub_email_search.settings import Settings
from envhub_email_search.view import moment

_LISTED = 20
_Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def import_mail(
    source: Annotated[
        str,
        typer.Argument(
            help="An mbox, a Maildir, a folder of .eml files, an archive of those, Kaggle's emails.csv, a Parquet "
            "file, a Hugging Face data set, or enron to download the whole corpus."
        ),
    ],
    index: Annotated[Path | None, typer.Option(help="The index file. By default, the environment's own.")] = None,
    owner: Annotated[
        list[str] | None,
        typer.Option(help="An address of the mailbox's owner, or MAILBOX=ADDRESS. Repeat it for each address."),
    ] = None,
    mailbox: Annotated[str | None, typer.Option(help="File all of the source under this name.")] = None,
    as_json: _Json = False,
) -> None:
    """Add mail to the index. Importing again adds only what is new."""
    from envhub_email_search.mail.importing import import_source

    if str(index) == "synthetic":
        raise envhub.InputError("The synthetic mailbox takes no imports. Give --index another name.")
    file = index.expanduser() if index else default_index()
    with _progress_bars() as progress:
        report = import_source(source, file, owner=owner or (), mailbox=mailbox, progress=progress)
    for skipped in report.skipped[:_LISTED]:
        _say(f"Skipped {skipped.name}: {skipped.reason}.", err=True)
    if len(report.skipped) > _LISTED:
        _say(f"Skipped {len(report.skipped) - _LISTED:,} more. --json names them all.", err=True)
    if as_json:
        counts = {"read": report.read, "indexed": report.indexed, "duplicates": report.duplicates}
        skips = {"skipped": len(report.skipped), "skipped_messages": [one._asdict() for one in report.skipped]}
        print(json.dumps({**counts, **skips, "mailboxes": report.owners, "index": str(file)}, indent=2))
        return
    for name, addresses in sorted(report.owners.items()):
        _say(f"{name}: {', '.join(addresses) or f'owner unknown. Import again with --owner {name}=ADDRESS'}")
    _say(
        f"Read {report.read:,}: {report.indexed:,} indexed, {report.duplicates:,} duplicates, "
        f"{len(report.skipped):,} skipped. The index is {file}"
    )


def search_mail(
    words: Annotated[list[str] | None, typer.Argument(help="All must match. With none, the newest mail.")] = None,
    inbox: Annotated[str | None, typer.Option(help="An address or a mailbox. By default, all the mail.")] = None,
    from_addr: Annotated[str | None, typer.Option("--from", help="The sender's address.")] = None,
    to_addr: Annotated[str | None, typer.Option("--to", help="An address in To or Cc.")] = None,
    after: Annotated[str | None, typer.Option(help="Sent on or after this date, as YYYY-MM-DD in UTC.")] = None,
    before: Annotated[str | None, typer.Option(help="Sent before this date.")] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, help="The most results.")] = 10,
    index: Annotated[str | None, typer.Option(help="An index file, or synthetic.")] = None,
    as_json: _Json = False,
) -> None:
    """Search the mail as the agent does."""
    try:
        sent_after, sent_before = (moment(day) if day else None for day in (after, before))
    except ValueError as error:
        raise envhub.InputError(str(error)) from None
    settings = Settings(index=index)
    if settings.is_synthetic:
        _say("This is the synthetic mailbox. To add your own mail: envhub email-search import SOURCE", err=True)
    with MailIndex(settings.index_file()) as mail:
        hits = mail.search(
            None if inbox is None else mail.inbox(inbox),
            words or [],
            from_addr=from_addr,
            to_addr=to_addr,
            sent_after=sent_after,
            sent_before=sent_before,
            limit=limit,
        )
    if as_json:
        rows = [{key: value for key, value in asdict(hit).items() if key != "id"} for hit in hits]
        print(json.dumps({"hits": rows, "synthetic": settings.is_synthetic}, indent=2))
        return
    for hit in hits:
        _say(f"{hit.date[:16]}  {hit.sender}  {hit.subject}")
        _say(f"  {hit.snippet}")
        _say(f"  {hit.message_id}")
    if not hits:
        _say("No results.")


def _say(line: str, err: bool = False) -> None:
    """Not through rich, which would read markup in the mail."""
    typer.echo(envhub.printable(line.replace("\n", " ")), err=err)


@contextmanager
def _progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """One bar on a terminal. In a log, a line as each stage starts, and another every ten seconds."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        bar, shown, due = bars.add_task("Starting", total=None), "", 0.0

        def update(stage: str, done: int, total: int) -> None:
            nonlocal shown, due
            if stage == shown and time.monotonic() < due:
                return
            if stage != shown:
                bars.reset(bar, description=stage)
            shown, due = stage, time.monotonic() + (0.1 if console.is_terminal else 10)
            bars.update(bar, completed=done, total=total or None)
            if not console.is_terminal:
                _say(f"{stage}: {done / total:.0%}" if total else stage, err=True)

        yield update

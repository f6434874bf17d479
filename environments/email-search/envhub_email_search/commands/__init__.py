"""`envhub email-search ...`"""

import typer

from envhub_email_search.commands.ask import ask
from envhub_email_search.commands.mail import import_mail, search_mail
from envhub_email_search.commands.questions import generate, report

app = typer.Typer(
    help="Import mail, search it, ask it questions, and make questions to train on.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("import")(import_mail)
app.command("search")(search_mail)
app.command()(ask)
app.command("questions")(report)
app.command()(generate)

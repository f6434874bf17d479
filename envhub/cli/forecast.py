"""The `forecast` command."""

from typing import Annotated

from typer import Argument, Option

from envhub.cli.options import AsJson
from envhub.cli.output import print_json, print_table, say


def forecast(
    run: Annotated[str, Argument(metavar="RUN", help="A run's name.")],
    target: Annotated[float | None, Option(help="A held-out reward. By default, 90% of the whole rise.")] = None,
    first: Annotated[int, Option("--from", min=0, metavar="STEP", help="Leave out earlier checks.")] = 0,
    last: Annotated[int | None, Option("--until", min=0, metavar="STEP", help="Leave out later checks.")] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a run's ceiling, and the training time to a target."""
    from envhub.forecast import report
    from envhub.forecast.outlook import Range
    from envhub.store.database import Store

    with Store() as store:
        found = report.forecast(store, run.removeprefix("run:"), target, first, last)
    if as_json:
        print_json(found.to_json())
        return
    if found.checks:
        latest, spent = found.checks[-1], report.span(found.checks[-1].seconds)
        say(f"{found.run}: held-out reward {latest.reward:.3f} at step {latest.step}, after {spent}.")
    say("\n".join(found.sentences()))
    later = [one for one in found.others if one.step > first]
    if later and (curves := found.outlook.curves):
        rows = []
        for one, draws in zip(later, curves.at([one.seconds for one in later]).T, strict=True):
            curve = Range.of(draws)
            rows.append([str(one.step), *(f"{value:.3f}" for value in (one.reward, curve.median, *curve.ci95))])
        say()
        print_table(["step", "measured", "forecast", "95% from", "to"], rows, numbers_from=0)

"""Import speed, memory and search latency: python benchmarks/mail_index.py [ARCHIVE] [--times 10]

ARCHIVE is laid out as CMU's Enron archive is. It is imported as it stands, and then `--times` over, with each round's
mailboxes, addresses and Message-IDs renamed so that no round is a duplicate of another. Needs Linux or macOS.
"""

import argparse
import io
import json
import os
import random
import re
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "environments" / "email-search"))

from envhub_email_search.mail.importing import import_source  # noqa: E402
from envhub_email_search.mail.index import MailIndex  # noqa: E402

DATA = Path(os.environ.get("ENVHUB_TEST_DATA", ROOT.parent / "shared" / "data"))
SEARCHES = 2000
LEAST_RATE, MOST_MEGABYTES, MOST_SLOWDOWN, MOST_P95_MS = 2000, 500, 1.3, 10


def multiplied(archive: Path, times: int, target: Path) -> Path:
    """Bodies stay as they are, so every word is `times` as common: the hard case for a search in one inbox."""
    with tarfile.open(target, "w:gz", compresslevel=1) as out:
        for number in range(times):
            prefix = "".join(chr(ord("a") + int(digit)) for digit in str(number))
            with tarfile.open(archive, "r|*") as original:
                for member in filter(tarfile.TarInfo.isfile, original):
                    head, *rest = re.split(rb"(\r?\n\r?\n)", original.extractfile(member).read(), maxsplit=1)
                    raw = head.replace(b"@", f"@{prefix}.".encode()) + b"".join(rest)
                    renamed = tarfile.TarInfo(re.sub(r"(maildir/[a-z]+)", rf"\1-{prefix}", member.name, count=1))
                    renamed.size = len(raw)
                    out.addfile(renamed, io.BytesIO(raw))
            out.members.clear()
    return target


def import_here(archive: str, index: str) -> None:
    start = time.perf_counter()
    report = import_source(archive, index)
    seconds = time.perf_counter() - start
    # The writer's peak and the reader's, added up.
    peak = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    print(json.dumps({"read": report.read, "indexed": report.indexed, "seconds": seconds, "megabytes": megabytes}))


def imported(archive: Path, index: Path) -> dict[str, float]:
    """In a new process, so that the peak of memory is this import's."""
    command = [sys.executable, __file__, str(archive), "--into", str(index)]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    result["rate"] = result["read"] / result["seconds"]
    print(
        f"{result['read']:,} messages, {result['indexed']:,} distinct: {result['seconds']:.1f} s, "
        f"{result['rate']:,.0f} messages/s, peak {result['megabytes']:.0f} MB, "
        f"file {index.stat().st_size / 1e6:.0f} MB",
        flush=True,
    )
    return result


def latencies(file: Path) -> list[float]:
    """Each search is for one to three words, common ones too, of a random mail, in an inbox that holds it."""
    draws, searches, seconds = random.Random(0), [], []
    with MailIndex(file) as index:
        for inbox in index.inboxes():
            for mail in index.mails(inbox):
                if found := sorted(set(re.findall(r"[a-z]{3,}", f"{mail.subject} {mail.body[:2000]}".lower()))):
                    searches.append((inbox, draws.sample(found, min(len(found), draws.randint(1, 3)))))
        for inbox, keywords in draws.choices(searches, k=SEARCHES):
            start = time.perf_counter()
            index.search(inbox, keywords, sent_before="2100-01-01")
            seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", nargs="?", type=Path, default=DATA / "enron" / "maildir-sample.tar.gz")
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--into", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.archive.is_file():
        parser.error(f"there is no archive at {arguments.archive}")
    if arguments.into:
        return import_here(arguments.archive, arguments.into)
    with tempfile.TemporaryDirectory() as scratch:
        small = imported(arguments.archive, Path(scratch, "small.sqlite"))
        archive = multiplied(arguments.archive, arguments.times, Path(scratch, "large.tar.gz"))
        large = imported(archive, Path(scratch, "large.sqlite"))
        cuts = [1000 * cut for cut in statistics.quantiles(latencies(Path(scratch, "large.sqlite")), n=100)]
    print(f"{SEARCHES:,} inbox searches: median {cuts[49]:.1f} ms, p95 {cuts[94]:.1f} ms, p99 {cuts[98]:.1f} ms")
    targets = {
        f"{LEAST_RATE:,} messages/s": small["rate"] >= LEAST_RATE,
        f"under {MOST_MEGABYTES} MB": large["megabytes"] < MOST_MEGABYTES,
        "linear time": small["rate"] / large["rate"] <= MOST_SLOWDOWN,
        f"p95 under {MOST_P95_MS} ms": cuts[94] < MOST_P95_MS,
    }
    missed = [name for name, met in targets.items() if not met]
    return sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()

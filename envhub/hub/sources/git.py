"""Reading from and writing to a git repository. No code in it runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

from envhub.errors import EnvhubError, InputError, redact
from envhub.hub.sources.locations import Git

_SECONDS = 600
# The files are checked out as they were committed, and a link cannot lead out of the clone.
_SETTINGS = ("-c", "core.symlinks=false", "-c", "core.autocrlf=false", "-c", "advice.detachedHead=false")
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitFailed(EnvhubError):
    """With what git said."""


def clone_branch(source: Git, folder: Path) -> None:
    """The tip of a branch or a tag. An empty repository clones too."""
    branch = [f"--branch={source.ref}"] if source.ref else []
    _git(folder.parent, "clone", "--quiet", "--depth=1", *branch, "--", source.url, str(folder), about=source)


def check_out(source: Git, folder: Path, commit: str | None = None) -> str:
    """Check out `commit`, or else the source's ref, and return the commit that is then there."""
    wanted = commit or source.ref or "HEAD"
    folder.mkdir()
    _git(folder, "init", "--quiet", *(["--object-format=sha256"] if len(wanted) == 64 else []), about=source)
    try:
        _git(folder, "fetch", "--quiet", "--depth=1", "--", source.url, wanted, about=source)
        revision = "FETCH_HEAD"
    except GitFailed:  # A short hash, or a server that gives out only branches and tags.
        _git(folder, "fetch", "--quiet", "--tags", "--", source.url, "+refs/heads/*:refs/remotes/all/*", about=source)
        revision = wanted
    try:
        found = _git(folder, "rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}", about=source)
    except GitFailed:
        raise InputError(f"{source.url} has no commit, branch or tag {wanted}.") from None
    if (commit or re.fullmatch(r"[0-9a-f]{40}", wanted)) and found != wanted:
        raise InputError(f"{source.url} gave the commit {found}, where {wanted} was expected. Nothing was installed.")
    _git(folder, "checkout", "--quiet", "--detach", found, about=source)
    return found


def commit_and_push(source: Git, folder: Path, files: list[Path], message: str) -> None:
    _git(folder, "add", "--force", "--", *map(str, files), about=source)
    try:
        _git(folder, "var", "GIT_COMMITTER_IDENT", about=source)
        author = []
    except GitFailed:
        author = ["-c", "user.name=envhub", "-c", "user.email=envhub@localhost"]
    _git(folder, *author, "commit", "--quiet", "--message", message, about=source)
    _git(folder, "push", "--quiet", "origin", "HEAD", about=source)


def _git(folder: Path, *arguments: str, about: Git) -> str:
    variables = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
    if not (sys.stdin and sys.stdin.isatty()):
        variables["GIT_TERMINAL_PROMPT"] = "0"
    command = ["git", *_SETTINGS, *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
    except FileNotFoundError:
        raise EnvhubError(f"{about} needs git, which is not installed.") from None
    except subprocess.TimeoutExpired:
        raise EnvhubError(f"git took over {_SECONDS} s on {about}.") from None
    if done.returncode:
        raise GitFailed(f"git failed on {about}:\n{redact(done.stderr.decode(errors='replace').strip())[-2000:]}")
    return done.stdout.decode(errors="replace").strip()

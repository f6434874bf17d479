"""Getting the SNIPS files, and reading their tagged sentences."""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx

import envhub

SOURCE = "https://raw.githubusercontent.com/monologg/JointBERT/00324f60dda4a491b2913bc3065ae93966caea3f/data/snips"
CHECKSUMS = {
    "train/label": "bfd7df6cf9dd76c5da5d8b61bc85f90386197bdd3d7510c1d324c051537b962f",
    "train/seq.in": "04ad1e3f2121d83c6478f9a4b17d2dbdc21d06d6127f73cb7af835ed733f9855",
    "train/seq.out": "fd5f2121d8055827e5d6b3d3bac30f3d7e94e82a5d437751960cbdd9e1b4f6d3",
    "dev/label": "9c1dd041216f647bcfca838aaf1a48eb5781e4404256d31ff07cd38a5436c52f",
    "dev/seq.in": "64e0f6d8ad8aab3a3828164d7d53731a0993d3ca1aed437ceaca6d3d568d410e",
    "dev/seq.out": "712e6d34feb8d52d208b820a5f8bae6e6ff990f08374507dfde22de389088319",
    "test/label": "37a26da3ad079bb41c42c85a3a8f827eb47efec4c5917ce5d08f4b2736e4f830",
    "test/seq.in": "c1e341173fcea2951a8ca371956a6f81c76de87b9583c62eb87edd6158fa3a7c",
    "test/seq.out": "58c07c9097d5e1f78889765c2a535a160f6455b90b3142055c8051847afcca47",
}
"""SHA-256, with LF line endings."""


def commands(part: str, folder: Path | None) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield each sentence of `train`, `dev` or `test`, with its intent and its slots."""
    files = (_checked_text(f"{part}/{name}", folder).splitlines() for name in ("seq.in", "label", "seq.out"))
    for sentence, intent, tags in zip(*files, strict=True):
        yield " ".join(sentence.split()), intent.strip(), slots_of(sentence.split(), tags.split())


def slots_of(words: list[str], tags: list[str]) -> dict[str, str]:
    """Gather the words that B- and I- tags mark. A slot that is filled twice has a comma between its values."""
    slots: dict[str, str] = {}
    for word, tag in zip(words, tags, strict=True):
        mark, _, slot = tag.partition("-")
        if slot:
            slots[slot] = f"{slots[slot]}{', ' if mark == 'B' else ' '}{word}" if slot in slots else word
    return slots


def _checked_text(name: str, folder: Path | None) -> str:
    """Return a file's text. A copy is kept, so the folder or the network is needed only once."""
    kept = envhub.data_folder("voice-commands") / name.replace("/", "-")
    is_kept = kept.is_file() and _is_sound(name, kept.read_bytes())
    if is_kept and folder is None:
        return kept.read_text("utf-8")
    data = (_read(folder.expanduser() / name) if folder else _download(name)).replace(b"\r\n", b"\n")
    if not _is_sound(name, data):
        error = envhub.InputError if folder else envhub.InfrastructureError
        raise error(f"{folder or SOURCE}/{name} is not the published file: its checksum differs.")
    if not is_kept:
        with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
            (staged := Path(scratch, kept.name)).write_bytes(data)
            staged.replace(kept)
    return data.decode()


def _is_sound(name: str, data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == CHECKSUMS[name]


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise envhub.InputError(
            f"Cannot read {file}: {error.strerror}. The folder is JointBERT's data/snips, with train, dev and test."
        ) from error


def _download(name: str) -> bytes:
    try:
        return httpx.get(f"{SOURCE}/{name}", follow_redirects=True, timeout=30).raise_for_status().content
    except httpx.HTTPError as error:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise envhub.InfrastructureError(
            f"Cannot download {SOURCE}/{name}: {cause}. If you have a copy of that folder, add --set folder=PATH."
        ) from error

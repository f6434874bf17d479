"""From the bytes of mail to text: charsets, encoded words and HTML."""

import binascii
import codecs
import html
import re
from functools import lru_cache
from itertools import groupby

# Mail programs name the narrow charset and then write in the wide one.
_WIDER = {
    **dict.fromkeys(("ascii", "iso8859-1"), "cp1252"),
    **dict.fromkeys(("gb2312", "gbk"), "gb18030"),
    "big5": "cp950",
    "euc_kr": "cp949",
    "iso2022_jp": "iso2022_jp_ext",
    "shift_jis": "cp932",
}
_ALIASES = {"windows-874": "cp874", "windows-31j": "cp932", "sjis": "cp932", "iso-8859-8-i": "iso-8859-8"}
_PYTHON_ONLY = {"idna", "punycode", "raw-unicode-escape", "unicode-escape", "undefined"}
_WORD = r"=\?([^?\s]{1,60})\?([bBqQ])\?([^?]*)\?="
_ENCODED_WORDS = re.compile(rf"{_WORD}(?:\s*{_WORD})*")
_SURROGATES = re.compile("[\ud800-\udfff]")
# Not html.parser, which takes quadratic time on unclosed tags in older releases of Python.
_MARKUP = re.compile(
    r"<!--.*?(?:-->|\Z)|<(script|style|title)\b.*?(?:</\1\s*>|\Z)|</?([a-z][a-z0-9]*+)[^<>]*+>|<[!?][^<>]*+>",
    re.DOTALL | re.IGNORECASE,
)
_BREAKS = {
    **dict.fromkeys(("p", "div", "br", "hr", "tr", "li", "dt", "dd", "table", "blockquote", "pre"), "\n"),
    **dict.fromkeys(("h1", "h2", "h3", "h4", "h5", "h6", "section", "article", "header", "footer"), "\n"),
    **dict.fromkeys(("td", "th", "img"), " "),
}


def decoded(data: bytes, charset: str = "") -> str:
    """Never fails. Other text is almost never valid UTF-8 by chance, so that outranks what the mail declares."""
    codec = _codec(charset[:60])
    if not data.isascii() and not codec.startswith(("utf-16", "utf-32")):
        try:
            return storable(data.decode("utf-8-sig"))
        except UnicodeDecodeError:
            pass
    return storable(data.decode(codec, "replace"))


def storable(text: str) -> str:
    """Without what SQLite cannot hold as text."""
    text = text.replace("\0", "")
    return text if text.isascii() else _SURROGATES.sub("\ufffd", text)


def header_text(value: str) -> str:
    """On one line, with its RFC 2047 words decoded."""
    return " ".join((_ENCODED_WORDS.sub(_decoded_words, value) if "=?" in value else value).split())


def html_text(markup: str) -> str:
    """What a reader would see, with a line for each block."""
    text = _MARKUP.sub(lambda tag: _BREAKS.get((tag[2] or "").lower(), ""), " ".join(markup.split()))
    text = html.unescape(re.sub(r"&#\d{9,};?", "\ufffd", text))  # int() refuses very long numbers.
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.split("\n"))))


@lru_cache(maxsize=256)
def _codec(charset: str) -> str:
    label = charset.strip().lower().partition("*")[0].removeprefix("x-")
    try:
        name = codecs.lookup(_ALIASES.get(label, label) or "ascii").name
        b"    ".decode(name, "replace")  # Refuses codecs such as zlib.
    except (LookupError, ValueError):
        return "cp1252"
    return "cp1252" if name in _PYTHON_ONLY else _WIDER.get(name, name)


def _decoded_words(run: re.Match[str]) -> str:
    # A character may be split between two words, so neighbours in one charset are decoded together.
    by_charset = groupby(re.findall(_WORD, run[0]), key=lambda word: word[0].lower())
    try:
        return "".join(decoded(b"".join(_bytes(*word[1:]) for word in words), name) for name, words in by_charset)
    except binascii.Error:
        return run[0]


def _bytes(encoding: str, text: str) -> bytes:
    return binascii.a2b_base64(f"{text}==".encode()) if encoding in "bB" else binascii.a2b_qp(text.encode(), True)

"""Words: how text is indexed, how keywords become a query, and where a snippet is cut."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice

MAX_WORDS, MAX_WORD_CHARS = 100, 200
# Thai, Lao, Myanmar, Khmer, kana, Hangul and Han. Spaces do not mark their words, so each character is indexed alone.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_WORD = re.compile(r"(?:[0-9A-Za-z\x80-\U0010ffff]|(?<=\d)[.,:/-](?=\d))+")
_SHOWN_WORD = re.compile(rf"[{_UNSPACED}]{{1,3}}|[^\s{_UNSPACED}]{{1,80}}")
_ENDING = "ations?|ments?|ings?|ies|ied|ed|es|ly|al|[sey]"
_PLACES_TRIED = 12


class _Translation(dict[int, str]):
    """A table for str.translate that fills itself."""

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code: int) -> str:
        return self.setdefault(code, self._rule(chr(code)))


def _kept(character: str) -> str:
    if character in "\u00ad\u200c\u200d":  # Invisible, and inside words.
        return ""
    return character if character.isascii() or unicodedata.category(character)[0] in "LNM" else " "


_KEPT = _Translation(_kept)
_UNACCENTED = _Translation(lambda character: unicodedata.normalize("NFKD", character)[0].lower()[0])


def indexed(text: str) -> str:
    """The text as FTS5 gets it. Private-use characters go, so neither mail nor a keyword can spell a `holder_token`."""
    return text if text.isascii() else _UNSPACED_CHARACTER.sub(r" \g<0> ", _plain(text))


def holder_token(holder: int) -> str:
    """Indexed with each mail of a mailbox or an address, so that FTS5 itself skips everyone else's mail."""
    return f"\ue000{holder}"


def words(keywords: Sequence[str]) -> list[str]:
    """The distinct words. A number such as 5,000 or 555-0100 is one word."""
    text = _plain(" ".join(keywords)[: MAX_WORDS * MAX_WORD_CHARS])
    found = (word[:MAX_WORD_CHARS] for word in _WORD.findall(text) if any(map(str.isalnum, word)))
    return list({word.lower(): word for word in found}.values())[:MAX_WORDS]


def phrase(word: str) -> str:
    """One of `words` in FTS5's syntax. It holds no quotation mark, so it cannot leave these."""
    return f'"{indexed(word)}"'


def snippet(body: str, wanted: Sequence[str], length: int) -> str:
    """About `length` words, from where most of the wanted ones stand together."""
    lowered = body.lower() if body.isascii() else body.translate(_UNACCENTED)
    places = sorted(
        (match.start(), number)
        for number, word in enumerate(wanted)
        for match in islice(re.finditer(_forms(word), lowered), _PLACES_TRIED)
    )
    centre = _densest(places, 5 * length)
    before = list(_SHOWN_WORD.finditer(body, max(0, centre - 12 * length - 80), centre + 1)) if places else []
    start = before[-min(len(before), length // 4 + 1)].start() if before else 0
    shown = list(islice(_SHOWN_WORD.finditer(body, start), length + 1))
    if len(shown) < length and before:  # Near the end there is room for more of what came before.
        start = before[-min(len(before), length // 4 + 1 + length - len(shown))].start()
    end = shown[length - 1].end() if len(shown) > length else len(body)
    return f"{'…' if start else ''}{' '.join(body[start:end].split())}{'…' if end < len(body) else ''}"


def _plain(text: str) -> str:
    # Symbols go first, or NFKC would spell out a trade mark sign as letters of its word.
    return unicodedata.normalize("NFKC", text.translate(_KEPT)).translate(_KEPT)


def _forms(word: str) -> str:
    """A pattern for the word and its inflections. It only places a snippet, so it need not be the stemmer's equal."""
    root = re.escape(re.sub(rf"(?<=\w{{3}})(?:(?<=(\w))\1(?:ing|ed)|{_ENDING})\Z", "", word.translate(_UNACCENTED)))
    if _UNSPACED_CHARACTER.search(word):
        return root
    # The root comes first, as re finds a literal prefix many times faster than a word boundary.
    return rf"{root}(?<![a-z0-9]{root})(?:[a-z]?(?:{_ENDING}))?(?![a-z0-9])"


def _densest(places: Sequence[tuple[int, int]], reach: int) -> int:
    best, most, ahead, inside = 0, 0, 0, Counter[int]()
    for place, word in places:
        while ahead < len(places) and places[ahead][0] <= place + reach:
            inside[places[ahead][1]] += 1
            ahead += 1
        if len(inside) > most:
            best, most = place, len(inside)
        inside[word] -= 1
        if not inside[word]:
            del inside[word]
    return best

"""A README as HTML that loads nothing and runs nothing."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


def readme_html(text: str) -> Markup:
    tokens = _PARSER.parse(text)
    if tokens and tokens[0].tag == "h1":
        del tokens[:3]  # The page has its own title.
    for token in tokens:
        if token.tag == "h1":
            token.tag = "h2"
        if alignment := token.attrs.pop("style", None):  # The page's policy forbids inline styles.
            token.attrs["class"] = str(alignment).removeprefix("text-align:")
        if token.children:
            token.children = _self_contained(token.children)
    return Markup(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def _self_contained(inline: list[Token]) -> list[Token]:
    """An image becomes its description. A link to a file beside the README, which is not served, becomes text."""
    kept, outward = [], False
    for token in inline:
        if token.type == "link_open":
            outward = bool(re.match(r"https?://|mailto:", str(token.attrs["href"]), re.IGNORECASE))
        if token.type == "image":
            kept.append(Token("text", "", 0, content=f"[image: {token.content}]" if token.content else "[image]"))
        elif outward or token.tag != "a":
            kept.append(token)
    return kept

"""A page as its reader sees it."""

from dataclasses import dataclass, field
from html.parser import HTMLParser

_VOID = {"meta", "link", "img", "input", "br", "hr"}


@dataclass
class Element:
    tag: str
    attributes: dict = field(default_factory=dict)
    children: list = field(default_factory=list)

    @property
    def text(self):
        return " ".join(" ".join(one if isinstance(one, str) else one.text for one in self.children).split())

    def all(self, selector="*"):
        """Descendants by tag, or by `.class`."""
        found = []
        for child in self.children:
            if isinstance(child, Element):
                if selector in ("*", child.tag, *(f".{name}" for name in child.attributes.get("class", "").split())):
                    found.append(child)
                found += child.all(selector)
        return found

    def texts(self, selector):
        return [one.text for one in self.all(selector)]

    def link(self, text):
        return next(one.attributes["href"] for one in self.all("a") if one.text == text)

    def table(self, index=0):
        """Its rows, each by column heading."""
        table = self.all("table")[index]
        return [dict(zip(table.texts("th"), row.texts("td"), strict=True)) for row in table.all("tr")[1:]]

    def addresses(self):
        return [value for one in self.all() for name, value in one.attributes.items() if name in ("href", "src")]


class _Builder(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document")]

    def handle_starttag(self, tag, attrs):
        self.open[-1].children.append(element := Element(tag, dict(attrs)))
        if tag not in _VOID:
            self.open.append(element)

    def handle_endtag(self, tag):
        if tag not in _VOID:
            assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def parse(html):
    builder = _Builder()
    builder.feed(html)
    [document] = builder.open
    return document


def read(client, address, status=200):
    answer = client.get(address)
    assert answer.status_code == status, address
    return parse(answer.text)


def assert_inert(page):
    """The sample's markup, had it got through, would have made an inline script or an event handler."""
    assert all(one.attributes.get("src") == "/live.js" for one in page.all("script"))
    assert not [name for one in page.all() for name in one.attributes if name.startswith("on") or name == "style"]

"""This module reads a page of the console as a person would: its words, tables and links."""

from html.parser import HTMLParser

_INLINE = {"a", "b", "code", "span"}


class PageText(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.links, self.tables = set(), {}
        """A table, under its label, is a list of rows. The first has the headings."""
        self._words, self._label, self._cell = [], None, None
        self.feed(html)
        self.text = _joined(self._words)

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self._words.append("" if tag in _INLINE else " ")
        if tag == "a":
            self.links.add(attributes["href"])
        elif attributes.get("role") == "region":
            self._label = attributes["aria-label"]
        elif tag == "tr":
            self.tables.setdefault(self._label, []).append([])
        elif tag in ("th", "td"):
            self._cell = len(self._words)

    def handle_endtag(self, tag):
        self._words.append("" if tag in _INLINE else " ")
        if tag in ("th", "td"):
            self.tables[self._label][-1].append(_joined(self._words[self._cell :]))

    def handle_data(self, data):
        self._words.append(data)

    def column(self, table, heading):
        headings, *rows = self.tables[table]
        return [row[headings.index(heading)] for row in rows]


def _joined(words):
    return " ".join("".join(words).split())


async def read_page(http, path, code=200, headers=None, **query):
    answer = await http.get(path, params=query or None, headers=headers)
    assert answer.status_code == code, answer.text
    assert "<img src=x" not in answer.text, "a user's markup must stay text"
    return PageText(answer.text)

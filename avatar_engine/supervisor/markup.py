"""The text of a web page, without what only styles it."""

import re
from contextlib import suppress
from html.parser import HTMLParser

_CLOSING = re.compile(r"</(?:p|div|span|a|li|td|h[1-6]|body|html|script|style)\s*>", re.I)
_LEAST_TAGS = 3
_UNSEEN = {"script", "style", "svg", "template", "noscript"}
_BLOCKS = {"p", "div", "br", "hr", "li", "tr", "dt", "dd", "pre", "title", "table", "ul", "ol"}
_BLOCKS |= {"section", "article", "header", "footer", "nav", "blockquote", "option", "caption"}
_BLOCKS |= {f"h{level}" for level in range(1, 7)}
_MARKS = {"td": " | ", "th": " | ", "sup": "^", "button": " ", "label": " "}


def is_html(text: str) -> bool:
    return "</" in text and len(_CLOSING.findall(text)) >= _LEAST_TAGS


def text_of(html: str) -> str:
    """Links keep their addresses, pictures their descriptions, and tables their rows."""
    page = _Page()
    with suppress(AssertionError):  # the parser's answer to some broken declarations
        end = html.rfind(">") + 1  # on tags that never close, the parser takes quadratic time
        page.feed(html[:end])
        page.close()
        page.handle_data(html[end:])
        lines = (line.rstrip().removeprefix(" | ") for line in "".join(page.parts).splitlines())
        return "\n".join(filter(None, lines))
    return html


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts, self._link = ["\n"], ""
        self._unseen = self._verbatim = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._unseen += tag in _UNSEEN
        self._verbatim += tag == "pre"
        given = dict(attrs)
        if self._unseen:
            return
        if mark := "\n" if tag in _BLOCKS else _MARKS.get(tag):
            self.parts.append(mark)
        if tag == "a":
            self._link = given.get("href") or ""
        elif shown := given.get({"img": "alt", "input": "value"}.get(tag, "")):
            self.handle_data(f" {shown} ")

    def handle_endtag(self, tag: str) -> None:
        self._unseen -= tag in _UNSEEN and self._unseen > 0
        self._verbatim -= tag == "pre" and self._verbatim > 0
        if tag in _BLOCKS:
            self.parts.append("\n")
        elif tag == "a":
            link, self._link = self._link, ""
            if link and not link.startswith(("#", "javascript:", "data:")):
                self.handle_data(f" ({link})")

    def handle_data(self, data: str) -> None:
        if not self._verbatim:
            data = re.sub(r"\s+", " ", data)
            data = data.lstrip() if self.parts[-1][-1].isspace() else data
        if data and not self._unseen:
            self.parts.append(data)

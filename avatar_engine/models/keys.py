"""Secrets come from the environment, and are struck from any text that could be kept.

A variable's name says that it holds a secret, and its value whether that can be told from ordinary
text. Striking a word such as "postgres" wherever it occurs would change answers and their scores,
so such a password is struck only after its variable's name, or inside its URL.
"""

import base64
import os
import re
import threading
from collections.abc import Iterator
from html.entities import codepoint2name
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from avatar_engine.core.data import encodable
from avatar_engine.core.errors import InputError

STRUCK = "[key]"

_SECRET_WORD = (
    r"([A-Z]*(PASSWORD|PASSWD|PASSPHRASE|PASSCODE|SECRET|TOKEN|CREDENTIAL)|PASS|PWD|PW"
    r"|[A-Z]*(API|ACCESS|ACCOUNT|AUTH|SECRET|PRIVATE|MASTER|SIGNING|ENCRYPTION)_?KEY)"
)
_SECRET_NAME = re.compile(rf"(^|_){_SECRET_WORD}S?(_|$)")
_SURE_SECRET_NAME = re.compile(rf"(^|_){_SECRET_WORD}S?$")
_MAYBE_SECRET_NAME = re.compile(
    r"(^|_)([A-Z]*KEYS?|AUTH|AUTHORIZATION|BEARER|COOKIES?|CREDS|JWT|PAT|SALT|SIG|WEBHOOK)(_|$)"
)
_NAMES_A_SETTING = re.compile(
    r"_(DIR|ENDPOINT|ENV|FIELD|FILE|HEADER|HOST|ID|LENGTH|LIMIT|METHOD|MODE|MODEL|NAME|PATH|PREFIX"
    r"|PROVIDER|REGION|SOCK|TTL|TYPE|URI|URL|USER|USERNAME|VERSION)$|(^|_)(MAX|MIN|NUM)_"
    r"|(CACHE|FOREIGN|GROUP|HOT|INDEX|OBJECT|PARTITION|PROJECT|PUBLIC|ROUTING|SORT)_?KEYS?$"
)
_PLACE = re.compile(
    r"((~|\.{1,2}|[A-Za-z]:)?[/\\]|[a-z+]+://)[\w.:/\\ -]*"
    r"|[\w./-]+(/[\w.-]+\.\w{2,7}|\.(json|pem|p12|crt|txt|toml|ya?ml))"
)
_ORDINARY = re.compile(r"[A-Za-z]+([_.][A-Za-z]+)+|[A-Za-z][a-z]{0,15}|[\d.:/-]+|.* .*")
"""A column's name, a word, a number or a date, or a phrase."""
_LOGIN = re.compile(r"""://([^\s:/@"']*)(?::(\S{1,500}?))?@(?=[\w.:\[\]-]*([/?,;"'\s]|$))""")
_ASSIGNMENT = re.compile(
    r"""(?<!\w)(\w+)["']?(?: *[=:] *(?:"([^"\n]+)"|'([^'\n]+)')|=([^\s;&,"']+))"""
)
_SHORT = 12
"""A shorter secret could be a part of another word, and shorter letters could be a word."""


class _Form(NamedTuple):
    """A way of writing a secret. Its `pattern` is tried only on text that holds the `clue`.

    A `phrase` is more than one word in ASCII.
    """

    size: int
    clue: str
    pattern: re.Pattern[str]
    phrase: bool


_lock = threading.Lock()
_forms: list[_Form] = []  # longest first: one key may begin another
_noted: dict[object, object] = {}


def read(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if _is_distinct(key):
        with _lock:
            _remember(_encodings(key))
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds a character that no key has. Set it again.")
    return key or None


def note_environment() -> None:
    """Learn the secrets that are in the environment now. They stay known if they leave it."""
    global _noted
    current = os.environ._data  # type: ignore[attr-defined]  # os.environ is 100 times as slow
    if current == _noted:
        return
    with _lock:
        now = current.copy()
        for name, value in now.items() - _noted.items():
            _remember(_forms_in(os.fsdecode(name), os.fsdecode(value).strip()))
        _noted = now


def scrub(text: str) -> str:
    """Text from a server or a tool, without secrets, and fit to be written as UTF-8."""
    note_environment()
    for form in _forms:
        if form.clue in text:
            text = form.pattern.sub(rf"\g<before>{STRUCK}", text)
    return encodable(text)


def longest_phrase() -> int:
    """The size of the longest secret whose beginning, unlike a word's, looks like finished text."""
    return next((form.size for form in _forms if form.phrase), 0)


def spells_out_a_secret(source: str) -> bool:
    """Whether code or a configuration file holds a secret that the environment need not have."""
    if any(_is_distinct(login[2] or "") and "{" not in login[2] for login in _logins(source)):
        return True
    return any(
        _says_secret(name) and _looks_generated(value, 8) and not _is_place(value)
        for name, value in _assignments(source)
        if "(" not in value
    )


def _remember(forms: Iterator[_Form]) -> None:
    global _forms
    _forms = sorted(dict.fromkeys([*_forms, *forms]), key=lambda form: -form.size)


def _forms_in(name: str, value: str) -> Iterator[_Form]:
    """Of a variable's value, and of the secrets inside a URL, a connection string or JSON."""
    for login in _logins(value):
        user, password = login[1], login[2]
        if password:
            yield _form(password, before=_escaped(f"{user}:"), after=f"(?={_escaped('@')})")
        if _is_distinct(secret := unquote(password or "")):
            yield from _encodings(secret)
        if _looks_generated(user, 16):
            yield from _encodings(user)
    inner = [(key, unquote(each)) for key, each in _assignments(value)]
    for key, secret in [(name, value), *inner]:
        if _is_secret(key, secret):
            parts = [part for part in re.split(r"[\s,]+|\\n", secret) if _looks_generated(part, 16)]
            for each in [secret, *parts]:
                yield from _encodings(each)
        elif _says_secret(key) and len(secret) > 3 and secret.isalnum():
            yield _form(secret, before=rf"\b{re.escape(key)}[\\\"']* *[=:] *[\\\"']*", after=r"\b")


def _logins(text: str) -> Iterator[re.Match[str]]:
    """The user and the password of each URL that has them. A port is no password."""
    return (m for m in _LOGIN.finditer(text) if not re.match(r"\d+/|\$[{A-Z]|%s|<", m[2] or ""))


def _assignments(text: str) -> Iterator[tuple[str, str]]:
    for name, *values in _ASSIGNMENT.findall(text):
        yield name, "".join(values)


def _words(name: str) -> str:
    """`apiKey2` and `api-key` both give API_KEY."""
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).upper()


def _says_secret(name: str) -> bool:
    words = _words(name)
    return bool(_SECRET_NAME.search(words)) and not _NAMES_A_SETTING.search(words)


def _is_secret(name: str, value: str) -> bool:
    """Under a name such as SORT_KEY or TOKEN_URL, the value has to look like a secret too."""
    words = _words(name)
    if name == "PWD" and Path(value).is_absolute():  # the shell's
        return False
    if not _is_distinct(value) or _is_place(value):
        return False
    if _SURE_SECRET_NAME.search(words) and _says_secret(name):
        return True
    if not (_SECRET_NAME.search(words) or _MAYBE_SECRET_NAME.search(words)):
        return False
    if _NAMES_A_SETTING.search(words):
        return _looks_generated(value, 16)
    if _looks_generated(value, 8):
        return True
    return not _ORDINARY.fullmatch(value) and (len(value) >= _SHORT or _says_secret(name))


def _is_distinct(value: str) -> bool:
    """Whether it would not occur in ordinary text, as "anything", "4096" and "<eos>" would."""
    if value.startswith("<") and value.endswith(">"):
        return False
    if value.isalpha():
        one_case = value.islower() or value.isupper() or value.istitle()
        return len(value) >= (_SHORT if one_case else 8)
    mixed = any(map(str.isalpha, value)) and any(map(str.isdigit, value))
    return len(value) >= (6 if mixed else 8)


def _is_place(value: str) -> bool:
    """A path or a URL. A key in base64 can begin with a slash too."""
    return bool(_PLACE.fullmatch(value)) and (
        os.access(value, os.F_OK) or not _looks_generated(value, 12)
    )


def _looks_generated(value: str, least: int) -> bool:
    """Whether it has so long a run of letters and digits that keeps changing between the kinds."""
    runs = re.findall(rf"[A-Za-z0-9]{{{least},}}", value)
    return any(len(re.findall(r"[A-Z]?[a-z]{2,}|[A-Z]+|[a-z]|\d+", run)) >= 4 for run in runs)


def _encodings(secret: str) -> Iterator[_Form]:
    if len(secret) < _SHORT:
        opening = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2}))"
        yield _form(secret, before=opening, after="(?![A-Za-z0-9])")
    else:
        yield _form(secret)
    raw = os.fsencode(secret)
    yield _form(raw.hex())
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield _form(encode(raw).decode())
        for offset in range(3):  # inside longer text, as in a Basic header, it can start anywhere
            first, last = -(-offset * 8 // 6), (offset + len(raw)) * 8 // 6
            yield _form(encode(bytes(offset) + raw).decode()[first:last])


def _form(secret: str, before: str = "", after: str = "") -> _Form:
    clue = max(re.findall("[A-Za-z0-9]*", secret), key=len)
    pattern = re.compile(f"(?P<before>{before}){_escaped(secret)}{after}")
    return _Form(len(secret), clue, pattern, not re.fullmatch("[!-~]*", secret))


def _escaped(text: str) -> str:
    """A pattern for it as it is, or as URLs, JSON, Python and HTML escape it, once or twice."""
    return "".join(c if c.isascii() and c.isalnum() else _escapes(c) for c in text)


def _escapes(character: str) -> str:
    code, units = ord(character), character.encode("utf-16-be", "surrogatepass")
    ways = [
        "".join(f"%(?:25)?{byte:02x}" for byte in os.fsencode(character)),
        "".join(rf"\\{{1,2}}u{unit}" for unit in units.hex(" ", 2).split()),
        f"&(?:#0*{code}|#x0*{code:x}|{codepoint2name.get(code, 'apos')});",
        {" ": r"\+", "\n": r"\\{1,2}n", "\t": r"\\{1,2}t"}.get(character, ""),
    ]
    return rf"(?:(?i:{'|'.join(filter(None, ways))})|\\{{0,3}}{re.escape(character)})"


def scrub_data(value: Any) -> Any:
    """JSON data with every string in it scrubbed."""
    if isinstance(value, dict):
        return {key: scrub_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [scrub_data(item) for item in value]
    return scrub(value) if isinstance(value, str) else value

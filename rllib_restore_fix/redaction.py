"""Removes secrets from manifests, reports, logs and error messages.

A secret is replaced by a marker that contains a digest of it, so two redacted values differ if the originals do.
Redaction is idempotent, which lets readers apply it to checkpoints that were written without it.
It takes time linear in the length of the text.
"""

import functools
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

_MARKER = re.compile(r"<redacted:[0-9a-f]{8}>")
_KEY_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Matched against the key's lower-case words, joined by "_". "token_dim" and "obs_key" are not secrets.
_SECRET_KEY = re.compile(
    r"password|passwd|passphrase|(^|_)(secret|credential)s?(_|$)"
    r"|(token|secret|(^|_)(pwd|pass|auth|authorization|bearer|cookies?|dsn|sig|signature|connection_string))$"
    r"|(api|access|account|private|auth|licen[cs]e|encryption|signing|subscription|ssh|wandb|openai)_?keys?(_id)?$"
)
_MODEL_SETTING_KEY = re.compile(
    r"(^|_)((forward|backward|low|high|band|single|multi)_pass|(input|output)_signature"
    r"|(bos|eos|pad|unk|cls|sep)_token)$"
)

_URI = re.compile(r"://(?P<rest>(?:(?!://)[^\s'\"]|(?<=\w)'(?=\w))*)")
_SCHEME = re.compile(r"[\w+]*\Z")
_MAX_SCHEME_LENGTH = 16
_AUTHORITY = re.compile(r"[^/?#]*")
_HOST = re.compile(r"(\[[\w:.%]+\]|[\w.-]*)(:\d{1,5})?")
_WINDOWS_DRIVE = re.compile(r"[A-Za-z]:(\\|\Z)")
# In these schemes, a name before "@" without a password is a container or a login name, not a token.
_SCHEMES_WITH_PUBLIC_USER = {"abfs", "abfss", "az", "wasb", "wasbs", "hdfs", "ftp", "sftp", "ssh", "git+ssh", "file"}
_PUBLIC_USERS = {"anonymous", "git"}

# The key of `'key': value` or `key=value`. After "/" or ",", `key=value` is a partition or trial directory's name.
_ASSIGNED_KEY = re.compile(
    r"(?P<quote>['\"])(?P<item>[\w. -]{1,64})(?P=quote): ?"
    r"|(?<![^\s?&;'\"(`])(?P<name>[\w.-]+)=(?P<is_literal>(?=b?['\"\[{]))?"
)
_UNQUOTED_VALUE = re.compile(r"(?!(None|True|False)\b|\.\.\.|<redacted:[0-9a-f]{8}>)[^\s&;'\"]+")
_LITERAL_TOKEN = re.compile(
    r"(?P<open>[\[{(])|(?P<close>[\]})])|<redacted:[0-9a-f]{8}>|(?P<number>-?\d+(?:\.\d+)?)"
    r"|b?(?P<quote>['\"])(?P<string>(?:\\.|(?!(?P=quote)).)*)(?P=quote)?|\w+|."
)
_MISPARSED_ASSIGNMENT = re.compile(r"(?P<key>[\w-]+)[:=](?P<value>.+)")
_MIN_KNOWN_SECRET_LENGTH = 4
"""Replacing a shorter value wherever it occurs in a message would also replace unrelated text."""


def is_secret_key(key: object) -> bool:
    """Return whether `key`, such as "api_key" or "dbPassword", names a credential."""
    return isinstance(key, str) and _is_secret_name(key)


@functools.lru_cache(maxsize=2048)
def _is_secret_name(key: str) -> bool:
    words = "_".join(_KEY_WORD.findall(key)).lower()
    return bool(_SECRET_KEY.search(words)) and not _MODEL_SETTING_KEY.search(words)


def redact(value: Any, key: object = None) -> Any:
    """Return a copy of nested dicts and lists without secrets. `key` is the key under which `value` is stored."""
    is_secret = is_secret_key(key)
    if isinstance(value, Mapping):
        return {
            redact_text(name) if isinstance(name, str) else name: redact(item, key if is_secret else name)
            for name, item in value.items()
        }
    if is_secret and not (value is None or isinstance(value, bool)):
        return _make_marker(str(value))
    if isinstance(value, list | tuple):
        items = [redact(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return redact_text(value) if isinstance(value, str) else value


def redact_text(text: str) -> str:
    """Return `text` without URI credentials, or the values of secret keys in `key=value` or in a dict's `repr`."""
    # Inserting a marker can change how the adjacent text is tokenized, so repeat until nothing changes.
    while ":" in text or "=" in text:
        redacted = _redact_assignments(_URI.sub(_redact_uri, text) if "://" in text else text)
        if redacted == text:
            break
        text = redacted
    return text


def redact_known_secrets(text: str, settings: object, config_types: tuple[type, ...] = ()) -> str:
    """Return `text` without any occurrence of the secrets in `settings`, such as in an environment's own error.

    The attributes of instances of `config_types` are searched like the items of a dict.
    """
    secrets = {secret for secret in _iter_secrets(settings, config_types) if len(secret) >= _MIN_KNOWN_SECRET_LENGTH}
    # Longest first, because one secret may contain another.
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _make_marker(secret))
    return redact_text(text)


def find_redacted_keys(settings: Mapping[Any, object]) -> list[str]:
    """Return the dotted keys of the values in `settings` that contain a redaction marker."""
    keys = []
    for key, value in settings.items():
        if isinstance(value, Mapping):
            keys += [f"{key}.{nested_key}" for nested_key in find_redacted_keys(value)]
        elif isinstance(value, str | list | tuple) and _MARKER.search(str(value)):
            keys.append(str(key))
    return keys


def _iter_secrets(settings: object, config_types: tuple[type, ...]) -> Iterator[str]:
    pending: list[tuple[object, bool]] = [(settings, False)]
    # The values are referenced so that their ids stay unique.
    visited: dict[tuple[int, bool], object] = {}
    while pending:
        value, is_secret = pending.pop()
        if (id(value), is_secret) in visited:
            continue
        visited[id(value), is_secret] = value
        if isinstance(value, config_types):
            pending.append((vars(value), is_secret))
        elif isinstance(value, Mapping):
            for key, item in value.items():
                pending += [(key, False), (item, is_secret or is_secret_key(key))]
        elif isinstance(value, list | tuple | set | frozenset):
            pending += [(item, is_secret) for item in value]
        elif is_secret and not (value is None or isinstance(value, bool)):
            yield str(value)
        elif isinstance(value, str):
            # YAML parses `api_key:value` without a space, and `api_key=value`, as a single string.
            match = _MISPARSED_ASSIGNMENT.fullmatch(value)
            if match and is_secret_key(match["key"]):
                yield match["value"]


def _redact_uri(match: re.Match[str]) -> str:
    rest = match["rest"]
    if "@" not in rest:
        return match[0]
    scheme = _SCHEME.findall(match.string[max(match.start() - _MAX_SCHEME_LENGTH, 0) : match.start()])[0]
    length = _measure_credentials(scheme.lower(), rest)
    return f"://{_make_marker(rest[:length])}{rest[length:]}"


def _measure_credentials(scheme: str, rest: str) -> int:
    """Return the length of the credentials at the start of `rest`, the part of a URI after "://", or 0."""
    authority = _AUTHORITY.findall(rest)[0]
    # A JDBC URI continues with ";key=value" after its hosts.
    hosts = re.split(r";\w+=", authority, maxsplit=1)[0].split(",")
    if all(map(_HOST.fullmatch, hosts)) or _WINDOWS_DRIVE.match(authority):
        return 0
    user_info = authority.rpartition("@")[0]
    if _MARKER.fullmatch(user_info):
        return 0
    if ":" in (user_info or authority):
        # Up to the last "@" of the URI, because passwords often contain an unescaped "/" or "@".
        return rest.rindex("@")
    return 0 if scheme in _SCHEMES_WITH_PUBLIC_USER or user_info in _PUBLIC_USERS else len(user_info)


def _redact_assignments(text: str) -> str:
    segments, copied_end, search_start = [], 0, 0
    while match := _ASSIGNED_KEY.search(text, search_start):
        search_start = match.end()
        if not is_secret_key(match["item"] or match["name"]):
            continue
        if match["item"] or match["is_literal"] is not None:
            spans, search_start = _find_literal_spans(text, match.end())
        elif value := _UNQUOTED_VALUE.match(text, match.end()):
            spans, search_start = [value.span()], value.end()
        else:
            continue
        for start, end in spans:
            segments += [text[copied_end:start], _make_marker(text[start:end])]
            copied_end = end
    return "".join(segments) + text[copied_end:]


def _find_literal_spans(text: str, start: int) -> tuple[list[tuple[int, int]], int]:
    """Return the spans of the strings and numbers, except dict keys, in the literal at `start`, and its end."""
    spans, depth = [], 0
    while token := _LITERAL_TOKEN.match(text, start):
        start = token.end()
        depth += bool(token["open"]) - bool(token["close"])
        is_dict_key = depth > 0 and text.startswith(":", start)
        if (token["number"] or token["quote"]) and not is_dict_key:
            spans.append(token.span("number" if token["number"] else "string"))
        if depth <= 0:
            break
    return spans, start


@functools.lru_cache(maxsize=256)
def _make_marker(secret: str) -> str:
    if not secret or _MARKER.fullmatch(secret):
        return secret
    # The salt is fixed because markers are compared across checkpoints. The iterations slow down guessing.
    digest = hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"rllib_restore_fix", 50_000, 4)
    return f"<redacted:{digest.hex()}>"

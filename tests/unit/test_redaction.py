"""Seeded property tests of secret redaction."""

import hashlib
import json
import random
import string
import time

import pytest

from rllib_restore_fix import read_checkpoint, redaction
from rllib_restore_fix.redaction import find_redacted_keys, is_secret_key, redact, redact_known_secrets, redact_text

SECRET_KEYS = ["api_key", "apiKey", "API_KEY", "dbPassword", "hf_token", "client_secret", "credentials", "db_pass"]
PUBLIC_KEYS = ["lr", "obs_key", "token_dim", "keys", "author", "bypass", "forward_pass", "eos_token", "sigma"]
FRAGMENTS = [
    *"/@:?&;='\"{}[](), \n\\#",
    *["://", "s3://", "abfs://", "host", "8080", "password", "token=", "'api_key': ", "None", "<redacted:0123abcd>"],
]


@pytest.fixture(autouse=True)
def use_fast_digest(monkeypatch):
    """The marker's digest is deliberately slow, and these tests compute thousands."""
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", lambda name, secret, *_: hashlib.sha256(secret).digest()[:4])
    redaction._make_marker.cache_clear()
    yield
    redaction._make_marker.cache_clear()


def make_secret(rng):
    return "S" + "".join(rng.choices(string.ascii_letters + string.digits, k=rng.choice([11, 40, 1000])))


def nest_randomly(value, rng):
    for _ in range(rng.randrange(5)):
        value = rng.choice([{rng.choice(PUBLIC_KEYS): value, 1: 2.5}, [0, value], (value, "text")])
    return value


@pytest.mark.parametrize("seed", range(5))
def test_a_nested_secret_is_redacted_in_values_and_in_their_text(seed):
    rng = random.Random(seed)
    for _ in range(200):
        secret = rng.choice([make_secret(rng), rng.randrange(10**11, 10**12)])
        value = nest_randomly({rng.choice(SECRET_KEYS): nest_randomly(secret, rng)}, rng)
        redacted = redact(value)
        assert str(secret) not in repr(redacted) + redact_text(repr(value)) + redact_text(json.dumps(value))
        assert redact(redacted) == redacted
        assert redact_text(repr(redacted)) == repr(redacted)


@pytest.mark.parametrize(
    "template",
    [
        "s3://user:{}@bucket/run",
        "Cannot parse 's3://user:a/{}@bucket/run'.",
        "s3://user:/{}@bucket",
        "redis://:{}@host:6379/0",
        "smtp://me@example.org:p@{}@host",
        "https://user:it's{}@host",
        "https://{}@host/repository.git",
        "simplecache::s3://user:{}@bucket",
        "https://proxy/?target=ftp://user:{}@host",
        "https://host/file?sv=1&sig={}&se=2",
        "host=db password={} port=5432",
        "Client(url='x', api_key='{}')",
        "{{'api_key': 'truncated {}",
    ],
)
def test_credentials_are_redacted_and_changes_remain_detectable(template):
    rng = random.Random(template)
    for _ in range(20):
        secrets = make_secret(rng), make_secret(rng)
        first, second = (redact_text(template.format(secret)) for secret in secrets)
        assert secrets[0][:10] not in first
        assert first != second
        assert first == redact_text(template.format(secrets[0])) == redact_text(first)


@pytest.mark.parametrize("seed", range(5))
def test_redaction_of_random_text_is_idempotent(seed):
    rng = random.Random(seed)
    for _ in range(2000):
        redacted = redact_text("".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 25))))
        assert redact_text(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "/home/me@example.org/runs/checkpoint_000001",
        "C:\\Users\\me@corp\\runs",
        "file:///home/me@corp/run@2",
        "file://C:/Users/me@corp",
        "s3://bucket/runs/model@v2",
        "hdfs://namenode:8020/user/me@corp/run",
        "https://host:8443/@scope/package?email=me@example.org",
        "https://host?email=me@example.org",
        "http://[::1]:8265/logs/a@b",
        "abfs://container@account.dfs.core.windows.net/run",
        "gs://anonymous@bucket/run",
        "git+https://git@host/project.git@v1",
        "git@host:project.git",
        "/data/token=BTC/part-0.parquet",
        "Invalid token: expected a number",
        "connect(auth=None, token=False)",
        "--set env_config.api_key=...",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_text(text) == text


def test_no_setting_of_rllib_is_a_secret(fixtures):
    settings = [json.loads(file.read_text())["info"]["settings"] for file in fixtures.glob("**/full_state.json")]
    settings += [read_checkpoint(directory).config for directory in fixtures.glob("ray-2.*/*/checkpoint")]
    keys = set(PUBLIC_KEYS)
    for mapping in settings:
        keys |= mapping.keys()
        settings += [value for value in mapping.values() if isinstance(value, dict)]
    assert len(keys) > 300
    assert list(filter(is_secret_key, keys)) == []


@pytest.mark.parametrize(
    "unit", ["a", "A", "://", "://a:", "s3://a:b@", "a,", "?a=", " token=", "'a': '", "'token': [", "'", '"token": "\\']
)
def test_redaction_takes_linear_time(unit):
    text = "x://" + unit * (200_000 // len(unit)) + "@="
    start = time.process_time()
    redact({text: text})
    # A linear pass takes under a second. A quadratic one takes minutes.
    assert time.process_time() - start < 10


def test_known_secrets_are_redacted_wherever_they_occur():
    settings = {"env_config": {"db": {"password": "PLACEHOLDER"}, "name": "CartPole"}}
    redacted = redact_known_secrets("CartPole rejected PLACEHOLDER.", settings)
    assert redacted == f"CartPole rejected {redact('PLACEHOLDER', 'password')}."


def test_redacted_keys_are_listed_in_dotted_form():
    settings = {"lr": 1, "env_config": {"db": {"password": "a"}, "hosts": ["s3://user:b@bucket"]}}
    assert find_redacted_keys(settings) == []
    assert find_redacted_keys(redact(settings)) == ["env_config.db.password", "env_config.hosts"]

"""The stop conditions and the save policy of `run`, from its options and from its file."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, cast

import click

from rllib_restore_fix.cli.experiment_file import RunOptions
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.manager.save_policy import DEFAULT_KEEP_LAST
from rllib_restore_fix.manager.stop_conditions import StopCondition, make_stop_condition

AUTO: Literal["auto"] = "auto"
Interval = int | timedelta | Literal["auto"]
_UNIT_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_TERM = re.compile(r"(\d+\.?\d*|\.\d+) *(sec|s|min|m|h|d) *")
_COUNT_FACTORS = {"k": 1e3, "K": 1e3, "M": 1e6}


def parse_duration(text: str) -> timedelta:
    """Parse a duration such as "90s", "10m" or "1h30m"."""
    terms = _DURATION_TERM.findall(text)
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms)
    if _DURATION_TERM.sub("", text.strip()) or not 1e-6 <= seconds < timedelta.max.total_seconds():
        raise click.BadParameter(f"{text!r} is not a positive duration, such as 90s, 10m, 1h30m or 2d.")
    return timedelta(seconds=seconds)


def parse_count(text: str) -> int:
    """Parse a positive integer such as "200000", "2e5" or "200k"."""
    try:
        number = round(float(text[:-1]) * _COUNT_FACTORS[text[-1]], 6) if text[-1:] in _COUNT_FACTORS else float(text)
    except ValueError:
        number = 0.0
    if not (number >= 1 and number.is_integer()):
        raise click.BadParameter(f"{text!r} is not a positive integer, such as 200000, 2e5 or 200k.")
    return int(number)


def parse_interval(text: str) -> Interval:
    """Parse the value of --every."""
    if text == AUTO:
        return AUTO
    try:
        return parse_duration(text) if text[-1:].islower() and text[-1] != "k" else parse_count(text)
    except click.BadParameter:
        raise click.BadParameter(f"{text!r} is not a number of iterations, a duration such as 10m, or auto.") from None


def parse_stop_condition(text: str) -> StopCondition:
    """Parse "METRIC=VALUE", "METRIC>=VALUE" or "METRIC<=VALUE"."""
    match = re.fullmatch(r"\s*([^<>=]*[^<>=\s])\s*([<>]?)=(.+)", text)
    if not match:
        raise click.BadParameter(f"{text!r} is not METRIC=VALUE, or 'METRIC<=VALUE' in quotes.")
    return make_stop_condition(match[1], match[3], is_upper_bound=match[2] == "<")


@dataclass
class SaveOptions:
    """When to save, and which checkpoints to keep. None means that the option was not provided."""

    every: Interval | None = None
    keep_last: int | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    metric: str | None = None
    mode: str | None = None


@dataclass
class SaveSettings:
    """The arguments of `CheckpointManager`."""

    every: int | timedelta | None
    keep_last: int
    keep_best: int
    keep_every: int | None
    metric: str | None
    mode: Literal["max", "min"]


def resolve_save_settings(options: SaveOptions, file: RunOptions, default_metric: str) -> SaveSettings:
    """Combine the command's `options` with those of the `file`, which have Tune's meaning.

    Raises:
        ConfigError: A metric or a mode is provided, but nothing is ranked.
    """
    file_interval = 1 if file.checkpoint_frequency is None else file.checkpoint_frequency or AUTO
    every = options.every or file_interval
    # With a score attribute, Tune keeps the best `num_to_keep` checkpoints and the newest.
    file_keep_best = (file.num_to_keep or 0) if file.metric else 0
    keep_best = file_keep_best if options.keep_best is None else options.keep_best
    keep_last = options.keep_last or (1 if file_keep_best else file.num_to_keep) or DEFAULT_KEEP_LAST
    # Without `num_to_keep`, it keeps every periodic checkpoint.
    keeps_all = not (file.num_to_keep or options.keep_last or options.every or options.keep_best)
    keep_every = options.keep_every or (keeps_all and file.checkpoint_frequency) or None
    if (options.metric or options.mode) and not keep_best:
        raise ConfigError("--metric and --mode rank the checkpoints for --keep-best. Add --keep-best N.")
    metric = (options.metric or file.metric or default_metric) if keep_best else None
    mode = cast("Literal['max', 'min']", options.mode or (None if options.metric else file.mode) or "max")
    return SaveSettings(None if every == AUTO else every, keep_last, keep_best, keep_every, metric, mode)

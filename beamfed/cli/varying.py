"""Turns the values of `--vary` into the arguments of `train` for each combination."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
from click.core import ParameterSource

from beamfed.cli import train
from beamfed.cli.privacy_options import privacy_options
from beamfed.data.names import quote
from beamfed.errors import InputError, suggest
from beamfed.workflows.comparing.variants import check_variable, combinations

_DEFAULT = "none"
_MAKE_PRIVATE = ("epsilon", "noise_multiplier")
_log = logging.getLogger(__name__)


def each_combination(
    vary: Sequence[str], given: Mapping[str, Any]
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yields, for each combination, its varied settings and all of its arguments for `train`."""
    options, usual = _options(), train.command.make_context("train", ["DATA"]).params
    values: dict[str, list[Any]] = {}
    for text in vary:
        key, texts = _parsed(text, options)
        values.setdefault(key, []).extend(_converted(key, options[key], each) for each in texts)
    found = []
    for settings in combinations(values):
        own = dict(given)
        for key, value in settings.items():
            name = str(options[key].name)
            own[name] = (
                usual[name] if value is None else (value,) if options[key].multiple else value
            )
        found.append((settings, own))
    any_is_private = any(_is_private(own) for _, own in found)
    for settings, own in found:
        # Flags such as --delta are meant for the private runs, and the others would refuse them.
        reset = _only_for_private_runs() if any_is_private and not _is_private(own) else set()
        yield settings, own | {name: usual[name] for name in reset}


def warn_of_overridden(vary: Sequence[str], context: click.Context) -> None:
    """Warns of each flag that is both varied and given by itself, since the varied values win."""
    options = _options()
    for key in dict.fromkeys(_parsed(text, options)[0] for text in vary):
        if context.get_parameter_source(str(options[key].name)) is not ParameterSource.DEFAULT:
            _log.warning("--%s is ignored, since --vary %s gives its values.", key, key)


def _options() -> dict[str, click.Option]:
    """Returns the options of `train` that `--vary` can name, by their flags without dashes."""
    options = (p for p in train.command.params if isinstance(p, click.Option) and p.expose_value)
    return {
        p.opts[0].removeprefix("--"): p for p in options if p.name not in ("as_json", "explain")
    }


def _parsed(text: str, options: Mapping[str, click.Option]) -> tuple[str, list[str]]:
    key, _, listed = text.partition("=")
    key = key.strip().removeprefix("--").replace("_", "-")
    texts = [each.strip() for each in listed.split(";" if ";" in listed else ",")]
    if not any(texts):
        raise InputError(f"--vary takes FLAG=A,B, such as client-lr=0.03,0.1, not {quote(text)}.")
    check_variable(key)
    if key not in options:
        longer = [name for name in options if name.endswith(f"-{key}")]  # such as client-lr for lr
        hint = f" Did you mean {' or '.join(longer)}?" if longer else suggest(key, options)
        raise InputError(f"--vary names {quote(key)}, which is no flag of train.{hint}")
    return key, list(filter(None, texts))


def _converted(key: str, option: click.Option, text: str) -> Any:
    if text.lower() == _DEFAULT:
        return None
    try:
        return option.type.convert(text, option, None)
    except click.BadParameter as error:
        raise InputError(f"In --vary {key}, {error.message}") from None


def _is_private(arguments: Mapping[str, Any]) -> bool:
    return any(arguments[name] is not None for name in _MAKE_PRIVATE)


def _only_for_private_runs() -> set[str]:
    """Returns the privacy options, except those such as `--labels` that any run takes."""
    from beamfed.privacy.settings import Privacy

    flags = {str(option.name) for option in privacy_options(click.Command("privacy")).params}
    return flags & {field.name for field in dataclasses.fields(Privacy)}

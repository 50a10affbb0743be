"""The public names, signatures and flags. Those of a release are kept for good.

After adding one, run this file as a program to list it in public_surface.txt. A line there may gain
optional arguments, and is never removed.
"""

import dataclasses
import enum
import functools
import inspect
from pathlib import Path

import click
import pytest

import beamfed as bf
from beamfed.cli.main import beamfed

PINNED = Path(__file__).with_name("public_surface.txt")


def signature(function):
    found = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty, default=shown(p.default)) for p in found.parameters.values()
    ]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def shown(default):
    """A default that has no stable repr is pinned by its name."""
    return getattr(default, "__name__", default) if inspect.isroutine(default) else default


def describe(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, enum.EnumMeta):
        yield from (f"{name}.{member.name}" for member in value)
    elif inspect.isclass(value):
        yield from describe_class(name, value)
    else:
        yield name + (signature(value) if callable(value) else "")


def describe_class(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("beamfed.")]
    members = {key: member for base in reversed(own) for key, member in vars(base).items()}
    if hasattr(cls, "DESCRIPTOR"):
        members = dict.fromkeys(cls.DESCRIPTOR.fields_by_name)
    if dataclasses.is_dataclass(cls):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(cls))
    made_by_users = "__init__" in members and cls.__name__ not in MADE_BY_THE_LIBRARY
    yield name + (signature(cls) if made_by_users else "")
    for key, member in sorted(members.items()):
        if not key.startswith("_") and key not in INTERNAL.get(cls.__name__, ()):
            is_method = inspect.isroutine(member) and not isinstance(
                member, functools.cached_property
            )
            yield f"{name}.{key}" + (signature(getattr(cls, key)) if is_method else "")


MADE_BY_THE_LIBRARY = {"Computation", "Dataset", "Net", "OpBuilder", "Operation", "Output", "Run"}
# They have no underscore because other packages of beamfed use them. The manual does not name them.
INTERNAL = {
    "Computation": {"bind"},
    "FederatedComputation": {"bind"},
    "Output": {"handle"},
    "Store": {"all_sizes", "column"},
    "TensorType": {"dims"},
}


def commands():
    context = click.Context(beamfed)
    return [beamfed.get_command(context, name) for name in beamfed.list_commands(context)]


def surface():
    for name in bf.__all__:
        yield from describe(f"bf.{name}", getattr(bf, name))
    for command in commands():
        for parameter in command.params:
            words = [*parameter.opts, *parameter.secondary_opts]
            choices = "|".join(getattr(parameter.type, "choices", ()))
            default = parameter.default if isinstance(parameter.default, int | float | str) else ""
            yield " ".join(
                filter(None, ["beamfed", command.name, *words, choices, default and f"= {default}"])
            )


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize("command", commands(), ids=lambda command: command.name)
def test_every_command_has_an_example_and_json(cli, command):
    status, out, _ = cli(command.name, "--help")
    assert status == 0
    assert f"beamfed {command.name} " in out.partition("Example")[2]
    assert "--json" in out


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))

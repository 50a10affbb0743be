"""The public names, signatures and flags. Those of a release are kept for good.

After adding one, run this file as a program to list it in public_surface.txt. Each release's list
is kept in released/, and today's must cover it.
"""

import ast
import dataclasses
import enum
import functools
import inspect
import re
from pathlib import Path

import click
import pytest
from apache_beam.ml.inference.base import ModelHandler

import beamfed as bf
from beamfed.analytics.questions import Answer
from beamfed.cli.main import beamfed
from beamfed.data.store import Clients
from beamfed.learning.stacking import Uploads
from beamfed.privacy.budget import Budget
from beamfed.workflows.train_transform import Trained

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
    members |= dict.fromkeys(ATTRIBUTES.get(cls.__name__, ()))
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
MADE_BY_THE_LIBRARY |= {
    "Answer",
    "BoundModel",
    "Budget",
    "Clients",
    "GateError",
    "Trained",
    "Uploads",
}
# The manual teaches these, which only an instance has.
ATTRIBUTES = {
    "Net": ("id_counts", "mask", "outputs", "training"),
    "Run": ("path", "settings"),
    "Store": ("clients", "columns", "examples", "path"),
}
# They have no underscore because other packages of beamfed use them. The manual does not name them.
INTERNAL = {
    "Answer": {"of_dates"},
    "Budget": {"allowance", "check", "epsilon_of", "mu_squared_for", "uses"},
    "Clients": {"stored_bytes"},
    "Computation": {"bind"},
    "FederatedComputation": {"bind"},
    "Operation": {"attrs", "definition", "location"},
    "Output": {"handle"},
    "Store": {"all_sizes", "column"},
    "TensorType": {"dims"},
    "Uploads": {"bound", "bytes", "colluding", "culprit", "divisor", "extra_bytes"},
}
INTERNAL["Uploads"] |= {"noise_multiplier", "replace", "values"}
# Only Beam calls these.
INTERNAL["Train"] = INTERNAL["WriteToStore"] = {"display_data", "expand"}
INTERNAL["ModelHandler"] = set(dir(ModelHandler))


def commands():
    context = click.Context(beamfed)
    return [beamfed.get_command(context, name) for name in beamfed.list_commands(context)]


def surface():
    for name in bf.__all__:
        yield from describe(f"bf.{name}", getattr(bf, name))
    yield from describe("Store.read gives Clients", Clients)
    yield from describe("Aggregator.aggregate takes Uploads", Uploads)
    yield from describe("analyze gives Answer", Answer)
    yield from describe("budget gives Budget", Budget)
    yield from describe("Train gives Trained", Trained)
    for command in commands():
        # A hidden option is parsed only so that it can be refused with a reason.
        for parameter in (p for p in command.params if not getattr(p, "hidden", False)):
            words = [*parameter.opts, *parameter.secondary_opts]
            choices = "|".join(getattr(parameter.type, "choices", ()))
            default = parameter.default if isinstance(parameter.default, int | float | str) else ""
            yield " ".join(
                filter(None, ["beamfed", command.name, *words, choices, default and f"= {default}"])
            )


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


def parameters(text):
    """The positional ones, and the default of each, from a signature as it is listed."""
    arguments = ast.parse(f"def f({re.sub('<[^<>]*>', '...', text)}: pass").body[0].args
    positional = [a.arg for a in arguments.posonlyargs + arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    names = positional + [a.arg for a in arguments.kwonlyargs]
    shown = (value and ast.unparse(value) for value in defaults + arguments.kw_defaults)
    return positional, dict(zip(names, shown, strict=True)), bool(arguments.vararg)


def covers(now, before):
    """Whether each call or command line that the released line allowed is allowed by this one."""
    if "(" not in before:
        start, _, default = before.partition(" = ")
        start = re.escape(start).replace(r"\|", r"(\|\S+)?\|")
        more_choices = start + r"(\|\S+)?" + re.escape(default and f" = {default}")
        return re.fullmatch(more_choices, now) is not None
    (name, _, new), (old_name, _, old) = now.partition("("), before.partition("(")
    if name != old_name or not new:
        return False
    (order, defaults, any_more), (old_order, old_defaults, had_more) = map(parameters, (new, old))
    kept = all(n in defaults and d in (None, defaults[n]) for n, d in old_defaults.items())
    optional = all(d is not None for n, d in defaults.items() if n not in old_defaults)
    return kept and optional and order[: len(old_order)] == old_order and any_more >= had_more


@pytest.mark.parametrize(
    "release", sorted(PINNED.with_name("released").iterdir()), ids=lambda p: p.stem
)
def test_each_releases_surface_is_covered(release):
    today = list(surface())
    lines = release.read_text().splitlines()
    assert [line for line in lines if not any(covers(now, line) for now in today)] == []


@pytest.mark.parametrize(
    ("now", "before", "covered"),
    [
        ("f(a, b=2, *, c=1, d=0)", "f(a, b, *, c=1)", True),
        ("f(b, a)", "f(a, b)", False),
        ("f(a, *, c=2)", "f(a, *, c=1)", False),
        ("f(a, *, d)", "f(a)", False),
        ("f(a)", "f(a, c=1)", False),
        ("train --x a|b|c = a", "train --x a|b = a", True),
        ("train --x a|b = b", "train --x a|b = a", False),
        ("train --xy", "train --x", False),
    ],
)
def test_the_cover_notices_a_break(now, before, covered):
    assert covers(now, before) == covered


@pytest.mark.parametrize("command", commands(), ids=lambda command: command.name)
def test_every_command_has_an_example_and_json(cli, command):
    status, out, _ = cli(command.name, "--help")
    assert status == 0
    assert f"beamfed {command.name} " in out.partition("Example")[2]
    assert "--json" in out


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))

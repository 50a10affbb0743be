"""No flag is dropped in silence."""

import re

import click
import pytest

import beamfed as bf
from beamfed.cli.flags import with_flags
from beamfed.cli.main import beamfed

CONTEXT = click.Context(beamfed)
COMMANDS = [beamfed.get_command(CONTEXT, name) for name in beamfed.list_commands(CONTEXT)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A regression on the number `x` and the category `colour`, and its data."""
    folder = tmp_path_factory.mktemp("flags")
    rows = (f"u{n % 3},{n / 10},{'red' if n % 2 else 'blue'},{n / 7},{n}\n" for n in range(30))
    (data := folder / "data.csv").write_text("user,x,colour,y,id\n" + "".join(rows))
    loaded = bf.load(data, client="user", label="y", exclude=["id"])
    bf.train(bf.fedavg(bf.models.linear()), loaded, rounds=1, out=folder / "run")
    return folder / "run", data


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_help_lists_each_flag_once_and_at_most_twelve_under_a_heading(cli, command):
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", cli(command.name, "--help").out, re.M)
    flags = {title: re.findall(r"^  (--(?!help)[\w-]+)", rows, re.M) for title, rows in sections}
    shown = [p.opts[0] for p in command.params if isinstance(p, click.Option) and not p.hidden]
    assert sorted(flag for own in flags.values() for flag in own) == sorted(shown)
    assert max(map(len, flags.values())) <= 12
    if "--rounds" in shown:
        assert next(iter(flags)) == "Start here"
        assert flags["Start here"][:3] == ["--client", "--label", "--out"]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_a_value_that_a_later_one_replaces_gets_a_warning(cli, caplog, command):
    for option in command.params:
        if isinstance(option, click.Option) and not (option.is_flag or option.multiple):
            flag = option.opts[0]
            cli(command.name, flag, 1, f"{flag}=2")
            assert f"{flag} 1 is ignored, since {flag}=2 follows it" in caplog.text


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--no-header --header", "--no-header is ignored, since --header follows it"),
        ("--job_name=a --job_name b", "--job_name is given twice"),
        ("--kind x=category --kind x=number", "only its last kind, 'number', counts"),
    ],
)
def test_the_last_value_counts(cli, trained, tmp_path, caplog, flags, warning):
    arguments = [trained[1], "--client", "user", "--out", tmp_path / "store", "--json"]
    assert cli("partition", *arguments, *flags.split()).json["columns"]["x"]["type"] == "float64"
    assert warning in with_flags(caplog.text)


def test_lists_add_up_and_a_value_may_be_repeated(cli, trained, tmp_path, caplog):
    run, data = trained
    flags = ["--exclude", "x", "--exclude", "id,colour", "--seed", 1, "--seed=1"]
    flags += ["--experiments=a", "--experiments=b", "--client", "user", "--client", "user"]
    assert cli("partition", data, *flags, "--out", tmp_path / "store").status == 0
    assert bf.load(tmp_path / "store").exclude == ("x", "id", "colour")
    out = tmp_path / "out.csv"
    assert cli("predict", run, data, "--keep", "id", "--keep", "y", "--out", out).status == 0
    assert out.read_text().startswith('"user","id","y","prediction"')
    assert not caplog.text


@pytest.mark.parametrize(
    ("command", "flags", "warning"),
    [
        ("evaluate", "--kind x=category", "training (number), so --kind x=category is ignored"),
        ("predict", "--kind colour=text", "training (category), so --kind colour=text is ignored"),
        ("evaluate", "--kind id=number", "does not read 'id'"),
        ("evaluate", "--client usr", "lacks a column that --client names (usr)"),
        ("predict", "--client usr", "lacks a column that --client names (usr)"),
        ("predict", "--split-into 2", "no use for --split-into"),
        ("predict", "--probabilities", "--probabilities adds nothing"),
        ("evaluate", "--kind x=number --kind colour=category --client user", ""),
    ],
)
def test_a_flag_that_a_trained_model_cannot_follow_gets_a_warning(
    cli, trained, tmp_path, caplog, command, flags, warning
):
    out = ["--out", tmp_path / "out.csv"] if command == "predict" else []
    assert cli(command, *trained, *flags.split(), *out).status == 0
    assert warning in with_flags(caplog.text) if warning else not caplog.text


def test_options_for_files_get_a_warning_where_none_is_read(trained, caplog):
    bf.load(trained[0] / "data", decimal=",", client_per_file=True)
    bf.load("digits", header=False)
    for flag in ("--decimal", "--client-per-file", "--header"):
        assert f"ignores {flag}." in with_flags(caplog.text)


def test_several_stores_get_a_true_message(cli, trained, tmp_path):
    other = bf.load(trained[1], client="user").partition(tmp_path / "store").path
    for sources in ([trained[0] / "data", other], [trained[1], other]):
        found = cli("train", *sources, "--out", tmp_path / "run")
        assert found.status == 2
        assert "is a store, and a store cannot be read together with other data" in found.err


def test_init_from_warns_of_a_kind_that_it_cannot_follow(cli, trained, tmp_path, caplog):
    run, data = trained
    flags = ["--client", "user", "--kind", "x=category", "--rounds", 1, "--init-from", run]
    assert cli("train", data, *flags, "--out", tmp_path / "next").status == 0
    assert "--kind x=category is ignored" in with_flags(caplog.text)

"""`inspect RUN --job` prints a job that gives the run's state again."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

import beamfed as bf
from tests.workflows.visits import train, visits, write_csv

OWN_CODE = """
import beamfed as bf

def model(net, x):
    return net.dense(x, net.outputs)

def halved(update):
    return bf.map_structure(lambda x: x / 2, update)

def sure(logits, labels):
    return logits.max(-1) > 0

@bf.process(0.0)
def total(state, data):
    return bf.federated_sum(bf.federated_map(lambda rows: 1.0, data)), ()
"""


@pytest.fixture
def made_again(cli, tmp_path, monkeypatch):
    """Deletes the run, and applies its job from another folder. Gives the job's steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_csv(Path("${a}: visits.csv"), visits() | {"no": [f"00{i % 3}" for i in range(180)]})
    Path("code").mkdir()
    Path("code/own_parts.py").write_text(OWN_CODE)

    def made_again():
        expected, job = bf.open_run("run").state_sha256, cli("inspect", "run", "--job")
        assert job.status == 0, job.err
        Path("job.yaml").write_text(job.out)
        shutil.rmtree("run")
        sys.modules.pop("own_parts", None)
        monkeypatch.setattr(sys, "path", [p for p in sys.path if not p.startswith(str(tmp_path))])
        monkeypatch.chdir("/")
        steps = cli("apply", tmp_path / "job.yaml", "--json").json["steps"]
        assert steps[-1]["state_sha256"] == expected and expected in job.out
        return yaml.safe_load(job.out)["steps"]

    yield made_again
    sys.modules.pop("own_parts", None)


@pytest.mark.parametrize(
    "flags",
    [
        "--model mlp",
        "--algorithm kmeans --clusters 2 --seed 3 --exclude no",
        "--model linear --algorithm fedyogi --tau 1e-05 --mu 0.1 --server-schedule cosine:4 "
        "--client-optimizer adam --quantize 4 --adaptive-clip --hold-out rows --kind no=category "
        "--class-weight yes=2.0",
        "--model code/own_parts.py:model --aggregator code/own_parts.py:halved --client-lr 0.1 "
        "--metrics code/own_parts.py:sure --top-k 0.5",
        "--model linear --noise-multiplier 1.0 --reproducible-noise --labels no,yes "
        "--scale x=0.0:2.0 --features x --secure-sum 24 --eval-every 0",
    ],
)
@pytest.mark.slow
def test_the_job_has_the_flags_that_were_typed(flags, made_again, cli):
    command = ["train", "${a}: visits.csv", "--client", "id", "--label", "y", "--out", "run"]
    for rounds in (1, 2):
        assert cli(*command, *flags.split(), "--rounds", rounds).status == 0
    [step] = made_again()
    typed = {word[2:] for word in [*command, *flags.split()] if word.startswith("--")}
    assert set(step["train"]) == typed | {"data", "rounds"}


@pytest.mark.slow
def test_a_process_of_the_users(made_again, cli):
    flags = ["--client", "id", "--cohort", 7, "--out", "run"]
    assert cli("run", "code/own_parts.py:total", "${a}: visits.csv", *flags).status == 0
    made_again()


@pytest.mark.slow
def test_a_run_from_python_that_no_flags_describe(made_again):
    data = bf.load("${a}: visits.csv", label="y", exclude="id", split_into=12, seed=5)
    first = train(data, "first", algorithm=bf.fedavg(bf.models.mlp([3])), eval_every=0)
    algorithm = bf.fedavg(bf.models.mlp([3]), server=bf.adam(0.1, beta2=0.5))
    privacy = bf.Privacy(noise_multiplier=1, clip=0.01, reproducible=True, public_init=True)
    secret = ["--s3_secret_access_key=hunter2"]
    test = bf.load("${a}: visits.csv", label="y")
    how = {"init_from": "latest:f*", "test": test, "privacy": privacy, "beam_flags": secret}
    train(data, "run", 2, algorithm, **how)
    _, step = made_again()
    assert step["train"]["init-from"] == first.path and "hunter2" not in str(step)


@pytest.mark.slow
def test_it_says_why_there_is_no_job(made_again, cli):
    train(visits(), "memory")
    data = bf.load("${a}: visits.csv", client="id", label="y")
    train(data, "lambda", algorithm=bf.fedavg(lambda net, x: net.dense(x, net.outputs)))
    for run, cause in {"memory": "was in memory", "lambda": "Its model, <lambda>, has no"}.items():
        refused = cli("inspect", run, "--job")
        assert (refused.status, refused.out) == (2, "") and cause in refused.err

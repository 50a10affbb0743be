"""A run records its kernels and keeps to them. Threads and caches change none of its bits."""

import re

import numpy as np
import pytest

import beamfed as bf
from beamfed.backends import native
from beamfed.data import decoded
from beamfed.rounds.engine import cached_engine
from tests.graph.checks import HAS_C_KERNELS

needs_c = pytest.mark.skipif(not HAS_C_KERNELS, reason="no C kernels were built")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return bf.load("digits").partition(tmp_path_factory.mktemp("digits") / "store").path


@pytest.fixture
def train(cli, store, tmp_path):
    def run(name, rounds, *flags):
        return cli("train", store, "--rounds", rounds, "--out", tmp_path / name, "--json", *flags)

    return run


@needs_c
@pytest.mark.slow
def test_a_run_keeps_the_kernels_that_it_began_with(train, cli, tmp_path, monkeypatch):
    with_c = train("c", 3).json
    train("c, resumed", 1)
    monkeypatch.setenv("BEAMFED_KERNELS", "numpy")
    with_numpy = train("numpy", 3).json
    train("numpy, resumed", 1)
    assert train("c, resumed", 3).json["state_sha256"] == with_c["state_sha256"]
    monkeypatch.delenv("BEAMFED_KERNELS")
    assert train("numpy, resumed", 3).json["state_sha256"] == with_numpy["state_sha256"]

    for name, kernels in [("c", "c1"), ("numpy", "numpy")]:
        assert re.search(rf"^  kernels +{kernels}$", cli("inspect", tmp_path / name).out, re.M)
        assert cli("inspect", tmp_path / name, "--json").json["kernels"] == kernels
    assert with_c["state_sha256"] != with_numpy["state_sha256"]
    ours, theirs = (bf.open_run(tmp_path / name).weights for name in ("c", "numpy"))
    for name, weight in ours.items():
        np.testing.assert_allclose(weight, theirs[name], atol=1e-4)


@needs_c
@pytest.mark.parametrize("other", ["numpy", "c0"])
@pytest.mark.slow
def test_a_worker_with_other_kernels_is_refused(train, store, cli, tmp_path, monkeypatch, other):
    train("run", 1)
    cached_engine.cache_clear()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(native, "installed_kernels", lambda: other)
        refused = train("run", 2)
        assert refused.status == 2
        assert f"kernels c1, and beamfed on this machine has {other}" in refused.err
        assert cli("evaluate", tmp_path / "run", store).status == 0
    assert train("run", 2).json["state_sha256"] == train("whole", 2).json["state_sha256"]


def test_a_mistyped_choice_of_kernels_is_refused(train, monkeypatch):
    monkeypatch.setenv("BEAMFED_KERNELS", "c")
    refused = train("run", 1)
    assert refused.status == 2 and "Set it to numpy, or leave it unset" in refused.err


@pytest.mark.slow
def test_the_bits_follow_neither_the_threads_nor_the_decoded_store(train, monkeypatch):
    made, decode = [], decoded._Decoded
    monkeypatch.setattr(decoded, "_Decoded", lambda *a: made.append(a) or decode(*a))
    hashes = {train(f"{n} threads", 4, "--threads", n).json["state_sha256"] for n in (1, 2, 5)}
    assert made
    made.clear()
    monkeypatch.setattr(decoded, "_MOST_BYTES", 0)
    assert hashes == {train("from the files", 4).json["state_sha256"]}
    assert not made

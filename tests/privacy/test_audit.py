import math

import pytest

from benchmarks import audit


@pytest.mark.parametrize("mechanism", ["poisson", "blt", "histogram"])
@pytest.mark.slow
def test_the_audit_passes_the_mechanism_and_catches_a_tenth_of_its_noise(mechanism, cli, tmp_path):
    def command(*words):
        return cli(*words, "--json").json

    sound = audit.audit(mechanism, 400, tmp_path, command)
    weak = audit.audit(mechanism, 400, tmp_path, command, sound.noise / 10)
    assert sound.lower_bound < audit.EPSILON < weak.lower_bound


def test_with_every_guess_right_the_bound_has_a_closed_form():
    chance = 0.05 ** (1 / 100)
    assert audit.lower_bound(0, 100, 100) == pytest.approx(math.log(chance / (1 - chance)))
    assert audit.lower_bound(400, 100, 50) == 0

from unittest import mock

import numpy as np
import pytest

from beamfed.rounds import jobs
from pipelines import tutorial

# As printed in TensorFlow Federated's "Custom Federated Algorithms, Part 2".
PUBLISHED = [21.605524, 20.365679, 19.274801, 18.311110, 17.457256, 17.278767]


@pytest.mark.slow
def test_the_six_published_losses_come_out_of_beam(test_data, capsys):
    with mock.patch.object(jobs, "invoke", wraps=jobs.invoke) as pipelines:
        tutorial.main([str(test_data / "mnist" / name) for name in ("train.npz", "test.npz")])
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    np.testing.assert_allclose(losses, PUBLISHED, rtol=1e-5)
    assert pipelines.call_count == 11

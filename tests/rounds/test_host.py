"""The program that calls beamfed is left as it was, and may fork.

Each test runs a function of `host_program.py` in a new process, since the first import and the
first job are where a host is changed.
"""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import threadpoolctl

from beamfed.rounds.threads import single_threaded_blas

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "scenario",
    [
        "each_call_leaves_the_host_as_it_was",
        "a_job_server_leaves_the_host_as_it_was",
        "the_hosts_own_draws_go_on_during_a_job",
        "a_forked_child_trains",
        "a_forked_child_is_refused_xla",
    ],
)
def test_in_a_new_process(scenario, tmp_path):
    program = [sys.executable, Path(__file__).with_name("host_program.py"), scenario]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_blas_keeps_one_thread_until_the_last_of_two_threads_is_done():
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    entered, may_leave, meanwhile = threading.Event(), threading.Event(), set()

    def other():
        with single_threaded_blas():
            entered.set()
            may_leave.wait()
            meanwhile.update(counts())

    def counts():
        return {library["num_threads"] for library in blas.info()}

    thread = threading.Thread(target=other)
    with blas.limit(limits=3):
        with single_threaded_blas():
            thread.start()
            entered.wait()
        may_leave.set()
        thread.join()
        assert 1 in meanwhile
        assert counts() == {3}


def test_a_workers_thread_limits_blas_although_the_host_has_set_a_limit():
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")

    def counts_on_a_worker():
        with single_threaded_blas():
            return [library["num_threads"] for library in blas.info()]

    with blas.limit(limits=3), ThreadPoolExecutor(1) as pool:
        assert 1 in pool.submit(counts_on_a_worker).result()
        with blas.limit(limits=2):
            assert {library["num_threads"] for library in blas.info()} == {2}

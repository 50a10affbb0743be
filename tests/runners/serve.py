"""Beam's Python job server and a pool of workers, on loopback.

Usage: serve.py JOB_PORT POOL_PORT threads|processes
"""

import sys
import threading

import grpc._server
from apache_beam.runners.portability.local_job_service import LocalJobServicer
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

add_port = grpc._server._Server.add_insecure_port
grpc._server._Server.add_insecure_port = lambda server, address: add_port(
    server, address.replace("[::]", "localhost")
)
job_port, pool_port, workers = sys.argv[1:]
pool = BeamFnExternalWorkerPoolServicer.start(workers == "processes", int(pool_port))
jobs = LocalJobServicer()
jobs.start_grpc_server(int(job_port))
threading.Event().wait()

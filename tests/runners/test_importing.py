"""Only the command line's own process leaves a part of Beam for later."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("is_own", [False, True])
def test_the_mongodb_connector_is_late_but_not_hidden(is_own):
    program = f"""
import sys
from beamfed.runners import importing
if {is_own}:
    importing.own_process()
beam = importing.import_beam()
assert ("pymongo" in sys.modules) == hasattr(beam.io, "ReadFromMongoDB") == {not is_own}
from apache_beam.io.mongodbio import MongoClient, ReadFromMongoDB
assert MongoClient is not None
"""
    subprocess.run([sys.executable, "-c", program], check=True)

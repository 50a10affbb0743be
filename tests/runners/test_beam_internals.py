"""The private names and patches of Beam that `runners/` relies on, so that a change is noticed."""

import random
import re
from pathlib import Path

import apache_beam as beam
from apache_beam.options import pipeline_options
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.worker import opcounters
from apache_beam.transforms import util

import beamfed
from beamfed.runners import direct, options


def test_the_options_that_were_set_are_read_back():
    options.parse_flags(["--s3_region_name=here"])
    try:
        found = options.file_system_options().view_as(pipeline_options.S3Options)
        assert found.s3_region_name == "here"
    finally:
        beam.io.filesystems.FileSystems.set_options(None)


def test_the_parser_has_beams_flags_and_the_options_keep_theirs():
    parser = options._beam_parser(pipeline_options.PipelineOptions)
    assert {"--runner", "--project", "--flink_master"} <= parser._option_string_actions.keys()
    assert pipeline_options.PipelineOptions(["--runner=x"])._flags == ["--runner=x"]


def test_a_reused_pipeline_keeps_its_proto_and_its_worker():
    assert callable(FnApiRunner._execute_bundle)
    reused = direct.ReusedPipeline(lambda start: start | beam.Map(str), options.parse_flags([]))
    reused.run(1)
    worker = reused._runner._worker
    reused.run(2)
    assert reused._runner.can_repeat and reused._runner._worker is worker is not None


def test_a_repeated_pipeline_passes_its_shuffles_and_measures_nothing(tmp_path, monkeypatch):
    def build(start):
        pairs = start | beam.FlatMap(lambda n: [(k % 2, k) for k in range(n)])
        (
            pairs
            | beam.CombinePerKey(sum)
            | beam.MapTuple(lambda k, n: (tmp_path / f"{k}-{n}").touch())
        )

    reused = direct.ReusedPipeline(build, options.parse_flags([]))
    reused.run(4)
    assert reused._runner.can_repeat
    cached = reused._runner._worker.bundle_processor_cache.cached_bundle_processors
    processors = [each for stage in cached.values() for each in stage]
    assert processors and all(each.monitoring_infos() == [] for each in processors)
    monkeypatch.setattr(beam.Pipeline, "run", None)
    reused.run(6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0-2", "0-6", "1-4", "1-9"]


def test_beam_draws_from_the_names_that_are_given_generators():
    assert util.random is random
    assert opcounters.random is random or isinstance(opcounters.random, random.Random)


def test_no_other_package_touches_a_private_name_of_beam():
    package = Path(beamfed.__file__).parent
    private = re.compile(r"apache_beam\S* import .*\b_\w|\b_?beam\w*(\(\))?(\.\w+)*\._[a-z]")
    paths = (path for path in package.rglob("*.py") if path.parent.name != "runners")
    assert [path.name for path in paths if private.search(path.read_text())] == []

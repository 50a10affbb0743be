"""Recognizes a study's folder, so that a command which needs a run can say what to give it."""

from beamfed.errors import InputError
from beamfed.records import files, ownership
from beamfed.runs.directory import is_run

RESULTS = "study.json"
STORES, RUNS, SCORES = "stores", "runs", "scores"
_START = b'{"beamfed_study": '


def has_results(path: files.PathLike) -> bool:
    """Returns whether `path` is a study that has finished at least once."""
    results = files.join(files.absolute(path), RESULTS)
    if not files.exists(results):
        return False
    with files.open_read(results) as stream:
        return stream.read(len(_START)) == _START


def is_study(path: files.PathLike) -> bool:
    """Returns whether `path` is the folder of a study, finished or not."""
    if is_run(path):
        return False
    folder = files.absolute(path)
    if files.exists(files.join(folder, ownership.MARK)):
        return bool({STORES, RESULTS}.intersection(files.list_names(folder)))
    return has_results(folder)


def refuse_study(path: files.PathLike) -> None:
    """Raises `InputError` if `path`, which should be a run, is a study."""
    if not is_study(path):
        return
    example = _first_run(files.absolute(path))
    if example is None:
        raise unfinished(path)
    raise InputError(
        f"{path} is a study, which is a folder of several runs. Name one of its runs, such as "
        f"{example}."
    )


def unfinished(path: files.PathLike) -> InputError:
    """Returns the error for a study that has no results yet."""
    return InputError(
        f"{path} is a study that has not finished, so it has no results yet. If it is no longer "
        "running, repeat its `beamfed compare` command to finish it."
    )


def _first_run(study: str) -> str | None:
    """Returns the path of one of the study's runs, and prefers a federated run to a baseline."""
    variants = files.list_names(files.join(study, RUNS))
    for variant in sorted(variants, key=lambda name: (name.startswith("pooled-"), name)):
        for seed in sorted(files.list_names(files.join(study, RUNS, variant))):
            if is_run(run := files.join(study, RUNS, variant, seed)):
                return run
    return None

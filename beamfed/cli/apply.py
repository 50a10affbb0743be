"""`beamfed apply`."""

import click

from beamfed.cli.common import BeamCommand, example, json_option, print_json, results_kept
from beamfed.errors import InputError
from beamfed.terminal import counted, show


@click.command(
    "apply", cls=BeamCommand, epilog=example("beamfed apply nightly.yaml --set date=2026-01-31")
)
@click.argument("job", metavar="JOB.yaml")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Set one of the job's parameters. May be repeated.",
)
@click.option("--check", is_flag=True, help="Check the file, and run nothing.")
@click.option(
    "--template_location",
    metavar="PATH",
    help="Do not run the job, but write it to PATH for Dataflow to start. Dataflow "
    "gives this flag to a Flex Template's launcher.",
)
@json_option
@click.pass_context
def command(
    context: click.Context,
    job: str,
    settings: tuple[str, ...],
    check: bool,
    template_location: str | None,
    as_json: bool,
    beam_flags: list[str],
) -> None:
    """Run the steps of a job file in order, until one fails.

    Each step is a beamfed command, and its keys are that command's flags and arguments. Relative
    paths start at the current folder.

    To resume an unfinished job, give the same command again. Flags that are not listed here are
    passed to Beam, and override those in the file.
    """
    from beamfed.cli.jobs.parameters import assignments
    from beamfed.cli.jobs.steps import check_waits, read_job

    steps = read_job(job, assignments(settings), beam_flags, context)
    if template_location:
        from beamfed.cli.jobs.template import write_job_as_template

        if check:
            raise InputError("--check writes nothing, so leave out --template_location.")
        write_job_as_template(steps, template_location)
        if as_json:
            print_json({"template": template_location})
        else:
            click.echo(f"Wrote {show(template_location)}")
        return
    check_waits(steps)
    # If a step fails, `--json` prints the context's object beside the error.
    done = context.ensure_object(dict)["steps"] = []
    for number, step in enumerate(steps, 1):
        about = {"command": step.name, "line": step.node.line}
        if check:
            done.append(about)
            continue
        click.echo(f"Step {number} of {len(steps)}: {step.name}", err=True)
        context.obj["failed_step"] = about
        with results_kept(context) as result:
            step.run(as_json)
        done.append(about | result)
    if as_json:
        print_json({"steps": done})
    elif check:
        click.echo(f"{show(job)} has {counted(len(steps), 'step')}, and no mistake was found.")

"""What `inspect` prints of a model file."""

from typing import Any

import click

from beamfed.cli.common import print_json
from beamfed.terminal import print_table, show


def show_model(path: str, as_json: bool) -> None:
    """Prints a model file's inputs, outputs, weights and operators."""
    from beamfed.interop.model_files import describe_model

    found = describe_model(path)
    if as_json:
        print_json(found)
        return
    click.echo(
        f"{show(path)}: a model in {found['format']} format, "
        f"{found['parameters']:,} parameters, {found['bytes']:,} bytes"
    )
    if guarantee := found.get("guarantee"):
        click.echo(show(guarantee))
    for part in ("inputs", "outputs", "weights"):
        if found[part]:
            click.echo(part.capitalize())
            print_table(map(_row, found[part]))
    click.echo("Operators")
    print_table(found["operators"].items())
    if found["unsupported"]:
        click.echo(f"beamfed cannot run it: it lacks {show(', '.join(found['unsupported']))}.")


def _row(tensor: dict[str, Any]) -> tuple[str, str, str]:
    dims = ["..."] if tensor["shape"] is None else tensor["shape"]
    shape = ",".join("?" if d is None else str(d) for d in dims)
    grid = tensor.get("quantization")
    note = f"scale {grid['scale']:.6g}, zero point {grid['zero_point']}" if grid else ""
    return tensor["name"], f"{tensor['dtype']}[{shape}]", note

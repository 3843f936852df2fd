"""hpctensor report"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from hpctensor.cli.job import Overwrite, job, parse_ranges
from hpctensor.errors import InputError


def report(
    source: Annotated[Path, typer.Argument(help="A result file, or ktensor text.")],
    output: Annotated[
        Path | None, typer.Option(help="A name ending in .html, .png or .pdf. By default, NAME.html here.")
    ] = None,
    components: Annotated[
        str | None, typer.Option(help="Their numbers, as in 1:5,9. By default, the 50 largest.")
    ] = None,
    modes: Annotated[str | None, typer.Option(help="Those to show, as in hour,origin. By default, all.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw a model's components, and how its fit went, as one page that works offline."""
    with job() as comm, comm.agreement():
        if comm.is_root:
            from hpctensor.io.files import stem_of

            name = stem_of(source).removesuffix(".model")
            numbers = None if components is None else parse_ranges(components, "--components")
            names = None if modes is None else [mode.strip() for mode in modes.split(",")]
            _write(source, output or Path(f"{name}.html"), name, numbers, names, overwrite)


def _write(
    source: Path, output: Path, title: str, components: Iterator[int] | None, modes: list[str] | None, overwrite: bool
) -> None:
    from hpctensor.io.models import read_model
    from hpctensor.io.outputs import claimed_outputs, whole_file
    from hpctensor.parallel.communicator import Communicator

    ending = output.suffix.lower()
    if ending not in (".html", ".htm", ".png", ".pdf"):
        raise InputError(f"{output}: a report's name ends in .html, .png or .pdf. Choose one of those.")
    with claimed_outputs([output], [source], overwrite, Communicator()):
        content = read_model(source)

        from hpctensor.report.figures import write_pdf, write_png
        from hpctensor.report.page import write_html

        with whole_file(output) as temporary:
            if ending in (".png", ".pdf"):
                (write_png if ending == ".png" else write_pdf)(temporary, content, components, modes)
            else:
                write_html(temporary, content, components, modes, title)
    print(f"Saved {output}", flush=True)

"""The commands that present a model: report and name."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hpctensor.cli.job import AsJson, Overwrite, job, parse_ranges, show
from hpctensor.errors import InputError
from hpctensor.words import escaped


def _for_modes(metavar: str, help: str) -> Any:
    return typer.Option(metavar=f"MODE={metavar}", help=help)


def report(
    source: Annotated[Path, typer.Argument(help="A result file, or ktensor text.")],
    output: Annotated[
        Path | None, typer.Option(help="A name ending in .html, .png or .pdf. By default, NAME.html here.")
    ] = None,
    components: Annotated[
        str | None, typer.Option(help="Those that get a card, as in 1:5,9. By default, the largest.")
    ] = None,
    modes: Annotated[
        str | None, typer.Option(help="Those to show, as in hour,origin. No other's labels are in the file.")
    ] = None,
    attributes: Annotated[list[str] | None, _for_modes("FILE", "A table that describes the mode's rows.")] = None,
    key: Annotated[list[str] | None, _for_modes("COLUMN", "Its column of labels, if not named as in the fit.")] = None,
    group: Annotated[list[str] | None, _for_modes("COLUMNS", "Its categories, to group the rows by.")] = None,
    places: Annotated[
        list[str] | None, typer.Option("--map", metavar="MODE=LAT,LON", help="Its latitude and longitude, for a map.")
    ] = None,
    shown: Annotated[
        list[str] | None, typer.Option("--show", metavar="MODE=COLUMNS", help="Its names, to show with the labels.")
    ] = None,
    encoding: Annotated[list[str] | None, _for_modes("NAME", "Its encoding, if not utf-8.")] = None,
    forecast: Annotated[
        int | None, typer.Option(help="How many bins of time to forecast, or 0. By default, two seasons.")
    ] = None,
    read_data: Annotated[
        bool | None, typer.Option(help="Read the fitted data again, to compare. By default, if their files are small.")
    ] = None,
    configuration: Annotated[
        bool, typer.Option("--configuration", help="Put the configuration on the page, which otherwise leaves it out.")
    ] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Draw a model's components, and how far to trust them, as one page that works offline."""
    with job() as comm, comm.agreement():
        if comm.is_root:
            from hpctensor.io.files import stem_of
            from hpctensor.io.models import read_model
            from hpctensor.report.formats import write_report
            from hpctensor.report.subject import subject_of

            title = stem_of(source).removesuffix(".model")
            output = output or Path(f"{title}.html")
            numbers = None if components is None else parse_ranges(components, "--components")
            names = None if modes is None else [mode.strip() for mode in modes.split(",")]
            tables = _tables(attributes, key=key, group=group, map=places, show=shown, encoding=encoding)
            subject = subject_of(read_model(source), numbers, names, tables, configuration)
            write_report(output, subject, title, forecast, read_data, [source], overwrite)
            show({"output": str(output)}, "Saved {output}".format_map, as_json, comm)


def _tables(files: list[str] | None, **options: list[str] | None) -> dict[str, dict[str, Any]]:
    """The options that describe tables, as Python's `attributes` has them."""
    tables: dict[str, dict[str, Any]] = {}
    for option, assignments in {"attributes": files, **options}.items():
        for assignment in assignments or ():
            mode, _, value = (part.strip() for part in assignment.partition("="))
            if not value:
                raise InputError(f"--{option} {assignment}: write a mode, an equals sign and a value.")
            if option != "attributes" and mode not in tables:
                raise InputError(f"--{option} {assignment} needs a table. Add --attributes {mode}=FILE.")
            keys, name = tables.setdefault(mode, {}), "table" if option == "attributes" else option
            if name in ("group", "map", "show"):
                keys[name] = [*keys.get(name, ()), *value.split(",")]
            elif keys.setdefault(name, value) != value:
                raise InputError(f"--{option} is given twice for {mode}. Keep one.")
    return tables


def name(
    source: Annotated[Path, typer.Argument(help="A result file.")],
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NUMBER=NAME...", help="As in 1=Commuters. 1= removes the name.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Name components, in the result file itself, and list their names."""
    with job() as comm, comm.agreement():
        if comm.is_root:
            from hpctensor.io.models import read_model
            from hpctensor.io.models.result import rename_components

            changes = {}
            for assignment in names or ():
                number, equals, text = assignment.partition("=")
                if not equals or not number.strip().isdecimal():
                    raise InputError(f'{assignment}: write a number, an equals sign and a name, as in 1="Late shift".')
                changes[int(number)] = text
            found = rename_components(source, changes) if changes else read_model(source).component_names
            show({"names": found}, _names_text, as_json, comm)


def _names_text(facts: dict[str, Any]) -> str:
    return "\n".join(f"{number}: {escaped(text)}" for number, text in facts["names"].items()) or "No names."

"""Writes the manual's reference from the code: the calls, the commands, the keys, and the rules for reading data.

    python docs/reference.py

The pages are kept in the repository, so that they can be read without building the site. A test says when they are
out of date.
"""

import inspect
import json
import re
import textwrap
from importlib import import_module
from pathlib import Path

import typer.main
from sphinx.pycode import ModuleAnalyzer

import hpctensor as ht
from hpctensor.cli import app
from hpctensor.config.keys import CheckpointConfig, Config, TensorConfig
from hpctensor.config.modes import ListedMode, Mode, Names
from hpctensor.config.schema import json_schema
from hpctensor.config.sources import Condition
from hpctensor.config.stream import StreamConfig
from hpctensor.solvers import SOLVERS, SolverConfig

FOLDER = Path(__file__).with_name("reference")
WIDTH = 120

CALLS = "fit select_rank stream load compare Model Stream Share Loss Constraint InputError Interrupted".split()  # noqa: SIM905
KEYS = {
    "The top level": Config,
    "A tensor": TensorConfig,
    "A mode of a table": Mode,
    "A mode of a tensor file": ListedMode,
    "A table of names": Names,
    "A condition under where": Condition,
    "The solver": SolverConfig,
    "Checkpoints": CheckpointConfig,
    "Streams": StreamConfig,
}
# Each module's docstring gives its rules, after a first paragraph about its code.
READERS = {
    "Tables": "io.tables.reader",
    "Delimited text": "io.tables.delimited",
    "Rows under the header": "io.tables.first_rows",
    "JSON Lines, Parquet, workbooks and frames": "io.tables.formats",
    "Labels": "io.tables.columns",
    "Times": "io.tables.times",
    "Conditions": "io.tables.where",
    "Derived columns": "io.tables.derive",
    "Shared modes": "io.labels.coupling",
    "Tensor files": "io.tensors",
    "Tensors as text": "io.tensors.text_headers",
    "NumPy files": "io.tensors.numpy_files",
    "MATLAB files": "io.tensors.matlab",
    "NetCDF files": "io.tensors.netcdf",
    "xarray and pandas": "config.given_data",
    "When a followed file is taken": "streaming.sources.watch",
    "Followed files that cannot be read": "streaming.sources.follow",
    "Stray times in a stream": "streaming.sources.slicing",
}
KINDS = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "boolean": "true or false",
    "array": "a list",
    "object": "a mapping",
}


def filled(text, first="", rest=""):
    return textwrap.fill(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def bullet(text):
    first, *others = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    return "\n\n".join([filled(first, "- ", "  "), *(filled(other, "  ", "  ") for other in others)])


def link(heading, page=""):
    anchor = re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
    return f"[{heading}]({page}#{anchor})"


def first_sentence(text):
    return re.split(r"(?<=\.)\s", " ".join(text.split()))[0]


def table(headings, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def public_calls():
    """Yields each public name with its object, and a class's own methods and properties after it."""
    for name in sorted(ht.__all__, key=CALLS.index):
        owner = getattr(ht, name)
        # The word tells `Stream` from `stream` in an anchor, which has no capitals.
        yield f"{'class ' * inspect.isclass(owner)}ht.{name}", owner
        for member, call in vars(owner).items() if owner in (ht.Model, ht.Stream) else ():
            if not member.startswith("_"):
                yield f"{name}.{member}", call


def signature(name, call):
    """Without the annotations, which the description of each argument gives in words."""
    parameters = inspect.signature(call).parameters
    plain = [each.replace(annotation=each.empty) for key, each in parameters.items() if key != "self"]
    return filled(f"{name}{inspect.Signature(plain)}", rest="    ")


def docstring_blocks(call):
    """Yields a docstring in Google's style as blocks of Markdown."""
    text, *sections = re.split(r"^(Args|Attributes|Returns|Raises|Examples):\n", inspect.getdoc(call), flags=re.M)
    yield text.strip()
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Examples":
            yield from (f"```pycon\n{each}\n```" if each[0] == ">" else each for each in body.strip().split("\n\n"))
        elif title == "Returns":
            yield filled(f"**Returns.** {' '.join(body.split())}")
        else:
            yield f"**{'Arguments' if title == 'Args' else title}**"
            items = re.findall(r"^(\w[^:\n]*): (.*(?:\n .*)*)", body, flags=re.M)
            yield "\n".join(bullet(f"`{names}`: {meaning}") for names, meaning in items)


def calls_page():
    yield "# Python calls"
    yield filled(
        "The examples take `import numpy as np` and `import hpctensor as ht` as given. Components count from 1, and "
        "array indices from 0. `help(ht.fit)` and so on give the same text."
    )
    calls = dict(public_calls())
    yield table(["name", "what it is"], [(link(name), first_sentence(call.__doc__)) for name, call in calls.items()])
    for name, call in calls.items():
        yield f"{'##' if 'ht.' in name else '###'} {name}"
        if inspect.isfunction(call) or call in (ht.Stream, ht.Share):
            yield f"```python\n{signature(name.split()[-1], call)}\n```"
        yield from docstring_blocks(call)


def option_row(option):
    if option.param_type_name == "argument":
        return f"`{option.metavar or option.name.upper()}`", "needed" * option.required, option.help or ""
    value = "" if option.is_flag else f" {option.metavar or option.opts[0][2:].upper()}"
    names = ", ".join(f"`{name}{value}`" for name in (*option.opts, *option.secondary_opts))
    has_default = option.default is not None and not option.is_flag
    return names, "needed" if option.required else f"`{option.default}`" * has_default, option.help or ""


def commands_page():
    yield "# Commands"
    yield filled(
        "`hpctensor COMMAND --help` gives the same text, and `python -m hpctensor` is the same program. "
        "[Running a fit](../guides/running.md) has what the commands have in common."
    )
    commands = typer.main.get_command(app).commands
    yield table(["command", "what it does"], [(link(name), first_sentence(c.help)) for name, c in commands.items()])
    twins = {name.partition(".")[2]: name for name, _ in public_calls() if "Stream" not in name}
    twins |= {"explain": twins["events"], "name": twins["name_components"]}
    for name, command in commands.items():
        yield f"## {name}"
        yield inspect.cleandoc(command.help)
        if twin := twins.get(name.replace("-", "_")):
            yield f"In Python it is {link(twin, 'python.md')}, which has the details."
        if command.params:
            yield table(["argument", "default", "meaning"], map(option_row, command.params))


def forms_of(schema):
    """Yields in words each form that a key's JSON Schema allows."""
    if "anyOf" in schema:
        for each in schema["anyOf"]:
            yield from forms_of(each)
    elif "enum" in schema or "const" in schema:
        yield from (f"`{word}`" for word in schema.get("enum") or [schema["const"]])
    elif "$ref" in schema:
        titles = {model.__name__: title for title, model in KEYS.items()}
        yield f"the keys of {link(titles[schema['$ref'].rpartition('/')[2]].lower())}"
    elif kind := KINDS.get(schema.get("type")):
        yield kind


def solvers_with(key):
    return {name: solver.Options for name, solver in SOLVERS.items() if key in solver.Options.model_fields}


def details_of(model, key):
    """The docstring under a key's field, in whichever class declares it."""
    if model is SolverConfig:
        model = next(iter(solvers_with(key).values()), model)
    field = next(name for name, each in model.model_fields.items() if (each.alias or name) == key)
    owners = (owner for owner in model.__mro__ if owner.__module__.startswith("hpctensor."))
    found = (ModuleAnalyzer.for_module(o.__module__).find_attr_docs().get((o.__name__, field)) for o in owners)
    return "\n".join(next(filter(None, found), []))


def keys_page():
    yield "# Configuration keys"
    yield filled(
        "A key that is unknown, or that could have no effect, is refused. `hpctensor schema` prints these keys as a "
        "JSON Schema, [for an editor](../guides/running.md#the-configuration)."
    )
    for title, model in KEYS.items():
        schema = json_schema()["$defs"].get(model.__name__, json_schema())
        yield f"## {title}"
        for key, form in schema["properties"].items():
            notes = [", ".join(dict.fromkeys(forms_of(form)))]
            if "default" in form:
                default = form["default"]
                notes.append(f"by default `{default if isinstance(default, str) else json.dumps(default)}`")
            if model is SolverConfig and 0 < len(solvers_with(key)) < len(SOLVERS):
                notes.append("for " + ", ".join(f"`{name}`" for name in solvers_with(key)))
            if key in schema.get("required", ()):
                notes.append("needed")
            yield bullet(f"**`{key}`** ({'; '.join(notes)}). {form['description']} {details_of(model, key)}".strip())


def reading_page():
    yield "# How data are read"
    yield filled(
        "These are the exact rules, for when a file is not read as you expected. The guides to "
        "[tables](../guides/tables.md), [tensor files](../guides/tensor-files.md) and [streams](../guides/streams.md) "
        "say how to use them."
    )
    for title, module in READERS.items():
        yield f"## {title}"
        yield inspect.getdoc(import_module(f"hpctensor.{module}")).partition("\n\n")[2]


def pages():
    """Returns each page's text, by its path."""
    blocks = {"python": calls_page(), "commands": commands_page(), "keys": keys_page(), "reading": reading_page()}
    notice = "<!-- Written by docs/reference.py. Change the code's own descriptions, and run that. -->"
    return {FOLDER / f"{name}.md": "\n\n".join([notice, *own]) + "\n" for name, own in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")

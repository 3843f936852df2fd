"""The manual is true to the code: its reference is current, its links lead somewhere, and its tutorials run."""

import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from rigs import MPI_ENVIRONMENT, launch

import hpctensor as ht
from hpctensor.config import read_yaml
from hpctensor.config.schema import json_schema

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
GUIDES = sorted((DOCS / "guides").glob("*.md"))
NUMBER = r"(?<![\w.])\d+\.\d+"
# What the test of the cluster's tutorial changes in its commands.
LAPTOP = {
    r"--shape \S+ --nonzeros \S+": "--shape 60,50,40 --nonzeros 5e4",
    r"--processes [\d,]+": "--processes 2 --repeats 1",
    r"^(pip|module|python3 -m venv|source) .*": "",
}


def blocks(page, *languages):
    """The code blocks in those languages, each as its language and its text."""
    found = re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), flags=re.M | re.S)
    return [(language, text) for language, text in found if language in languages]


@pytest.mark.slow
def test_the_reference_is_what_the_code_gives():
    pages = runpy.run_path(str(DOCS / "reference.py"))["pages"]()
    assert [path.name for path, text in pages.items() if path.read_text() != text] == [], "run docs/reference.py"


def test_the_guides_stay_short():
    assert sum(len(page.read_text().split()) for page in GUIDES) <= 20_000


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text(), flags=re.M)[0] == version


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "benchmarks/README.md"])
def test_the_links_of_a_page_outside_the_site_lead_somewhere(name):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / name).read_text())
    assert links
    for path, anchor in links:
        target = (ROOT / name).parent / path if path else ROOT / name
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), flags=re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path


def test_the_guides_write_their_configurations_with_keys_that_exist():
    known = json_schema()["properties"] | json_schema()["$defs"]["TensorConfig"]["properties"]
    examples = [read_yaml(text, page.name) for page in GUIDES for _, text in blocks(page, "yaml")]
    assert len(examples) > 10
    for example in examples:
        # An example is the top level, one tensor's keys, or tensors by name.
        tensors = example.pop("tensors", {}) | {name: keys for name, keys in example.items() if name not in known}
        assert [key for keys in tensors.values() for key in keys if key not in known] == []


@pytest.mark.slow
def test_the_python_tutorial_prints_and_draws_what_it_shows(tmp_path):
    page = DOCS / "tutorials" / "python.md"
    (tmp_path / "tutorial.py").write_text("\n".join(text for _, text in blocks(page, "python")))
    done = launch("-W", "error::UserWarning", "tutorial.py", folder=tmp_path, seconds=240)
    assert done.returncode == 0, done.stderr
    shown = "".join(text for _, text in blocks(page, "text"))
    # Another processor rounds differently, and so may stop a few iterations apart.
    assert re.sub(NUMBER, "", done.stdout).split() == re.sub(NUMBER, "", shown).split()
    printed, promised = ([float(number) for number in re.findall(NUMBER, text)] for text in (done.stdout, shown))
    assert printed == pytest.approx(promised, rel=0.02, abs=0.011)
    pictures = {Path(path).name for path in re.findall(r"!\[.*?\]\((.*?)\)", page.read_text())}
    assert pictures == {path.name for path in tmp_path.glob("*.png")}


@pytest.mark.slow
def test_the_cluster_tutorial_runs_as_far_as_a_laptop_can(tmp_path, program):
    """Slurm is a mock, which runs a job at once on two processes."""
    program("srun", 'while [[ $1 == -* ]]; do shift; done; exec mpiexec -n 2 "$@"')
    program("sbatch", 'while [[ $1 == -* ]]; do shift; done; SLURM_CPUS_PER_TASK=1 SLURM_NTASKS=2 exec bash "$@"')
    page = DOCS / "tutorials" / "cluster.md"
    for _, text in blocks(page, "yaml", "bash"):
        (tmp_path / re.search(r"^# (\S+)$", text, flags=re.M)[1]).write_text(text)
    script = "\n".join(text for _, text in blocks(page, "sh"))
    for pattern, smaller in LAPTOP.items():
        script = re.sub(pattern, smaller, script, flags=re.M)
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    environment = os.environ | MPI_ENVIRONMENT | {"PATH": path, "MPIEXEC_TIMEOUT": "120"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, timeout=400)
    assert done.returncode == 0, done.stderr.decode()
    assert b"exit status 75" in done.stdout and b"resuming from" in done.stderr
    for name in ("two.h5", "resumed.h5", "cluster.h5"):
        assert ht.compare(tmp_path / "laptop.h5", tmp_path / name)["similarity"].min() > 0.999
    assert len(list(tmp_path.glob("*.scaling/*.png"))) == 3

"""What a report may not hold: a hidden mode's labels, a folder's name, and the configuration unless asked."""

import numpy as np
import polars as pl
import pytest

import hpctensor as ht
from hpctensor.errors import InputError
from hpctensor.report.configuration import shown_configuration

PEOPLE = [f"Secret{n}" for n in range(8)]


def test_a_hidden_mode_is_masked_however_the_configuration_defines_it():
    text = """
    tensors:
      listed: {path: [/home/me/a.tns], modes: [{name: person, labels: [Secret]}, {name: item, labels: [tea]}]}
      wide: {modes: {person: {across: [Secret]}, day: at}, derive: {other: "who != 'Secret'"}}
      mail: {modes: {sender: {factor: person, names: {pairs: '[[1, "Secret"]]'}, across: [Secret]}}, where: {url: /a/b}}
    """
    masked, whole = shown_configuration(text, ["person"]), shown_configuration(text, [])
    assert "Secret" not in masked and "tea" in masked and "day: at" in masked
    assert whole.count("Secret") == 5 and "[a.tns]" in whole and "/a/b" in whole


@pytest.mark.slow
@pytest.mark.parametrize("run", [ht.fit, ht.stream])
def test_a_page_holds_no_hidden_label_and_no_folder(tmp_path, run):
    rng = np.random.default_rng(0)
    rates = np.full((8, 4, 50), 0.5)
    rates[:4, :2] = rates[4:, 2:] = 8
    rates[:4, :2, 40] *= 6
    rates[..., 20:24] *= run is ht.stream
    counts = rng.poisson(rates)
    who, item, day = np.repeat(np.argwhere(counts), counts[counts > 0], axis=0).T
    table, path = tmp_path / "log.csv", tmp_path / "m.html"
    pl.DataFrame({"who": np.array(PEOPLE)[who], "item": item, "at": np.datetime64("2024-01-01") + day}).write_csv(table)
    modes = {"person": "who", "item": "item", "day": {"column": "at", "every": "1d"}}
    keys = {"tensors": {"log": {"path": table, "modes": modes, "where": {"who": [*PEOPLE, "SecretAbsent"]}}}}
    keys |= {"stream": {"mode": "day", "warmup": 14}} if run is ht.stream else {}
    model = run(keys, rank=2, backend="numpy", starts=1, ridge=0, prior=0, output=tmp_path / "m.h5")

    def page(**options):
        model.report(path, [1], **options)
        text = path.read_text()
        assert tmp_path.name not in text
        return text

    everything = page(configuration=True)
    causes = everything.partition('id="anomalies"')[2].partition("</section>")[0]
    assert "2024-02-10" in causes and "Secret" in causes and "SecretAbsent" in everything and "log.csv" in everything
    without_people = page(modes=["item", "day"], configuration=True)
    assert "Secret" not in without_people and "2024-02-10" in without_people and "no row has a value" in without_people
    table.unlink()
    without_days = page(modes=["person"])
    assert "Secret0" in without_days and "are not compared" in without_days
    assert not any(text in without_days for text in ("2024-", "Feb", "SecretAbsent", "log.csv", "Configuration"))
    with pytest.raises(InputError, match="shows the labels of day"):
        page(modes=["person"], forecast=3)

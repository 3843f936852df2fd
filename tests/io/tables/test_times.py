import pytest
from marks import alone


def hour(form):
    return {"column": "a", "part": "hour", "format": "%Y-%m-%d %H:%M" + form}


@pytest.mark.parametrize(
    ("form", "written"),
    [
        (" %Z", "17:00 UTC"),
        (" %Z", "17:00 GMT"),
        (" %Z", "11:00 CST"),
        (" %Z", "12:00 CDT"),
        (" %Z", "19:00 GMT+2"),
        ("%z", "17:00Z"),
        ("%z", "22:30+05:30"),
        ("%:z", "18:00+01:00"),
        (" %z %Z", "18:00 +0100 CET"),
        (" GMT%z", "18:00 GMT+0100"),
        ("Z", "17:00Z"),
        (" UTC", "17:00 UTC"),
        ("+01:00", "18:00+01:00"),
    ],
)
@alone
def test_a_zone_in_a_format_counts(files, counts, form, written):
    assert counts(files([f"2023-02-01 {written}"]), a=hour(form), timezone="America/Chicago") == {11: 1}


@alone
def test_a_zone_that_cannot_be_placed_is_refused(files, refusal):
    modes = {"a": hour(" %Z"), "b": "b"}
    assert "A zone's name has to be" in refusal(files(["2023-02-01 17:00 IST"]), modes=modes, timezone="UTC")
    assert "Set tensors.x.timezone" in refusal(files(["2023-02-01 17:00 UTC"]), modes=modes)

import random
import re

import pytest

from hpctensor.io.labels.order import NUMBER, WEEKDAYS, natural_order

PIECES = {
    "plain": [*"aAbZz00129 -_/:=@[~", "10", "007"],
    "long runs": ["0" * 11, "1" * 12, "9" * 12, *"012a:/"],
    "any script": [*"ßSsσςΣİiéÉ0129a𝟗٣٠²\udc80", "ss"],  # noqa: RUF001
    "controls": [*"\0\1\2\n a01"],
    "weekdays and corners": [*WEEKDAYS, " 09:00", " 10:30", "1", "-2", "0.5", "-0", ", ", "3, ", "-1, "],
}


def by_definition(texts):
    def key(text):
        day = WEEKDAYS.index(text[:3]) if re.fullmatch(rf"({'|'.join(WEEKDAYS)})( \d\d:\d\d)?", text) else 7
        is_corner = re.fullmatch(r"-?\d+(\.\d+)?(, -?\d+(\.\d+)?)+", text)
        padded = re.sub(r"\d+", lambda digits: digits[0].zfill(24), text.casefold())
        return day, tuple(map(float, text.split(","))) if is_corner else (), padded, text

    if all(re.fullmatch(NUMBER, text) for text in texts):
        return sorted(set(texts), key=lambda text: (float(text.replace(",", ".")), key(text)))
    return sorted(set(texts), key=key)


@pytest.mark.parametrize("kind", PIECES)
def test_keys_sort_as_padded_digits_do(kind):
    rng = random.Random(0)
    texts = ["".join(rng.choices(PIECES[kind], k=rng.randrange(6))) for _ in range(2000)]
    assert natural_order(texts).tolist() == by_definition(texts)


def test_numbers_go_by_value_unless_one_text_is_none():
    texts = ["007", "7", "+7", "-0", "0", "-12", "-3,5", "1e+3", "1e+999", "-1e+999", "3.10", "3.9", "3.1", "9" * 30]
    assert natural_order(texts).tolist() == by_definition(texts)
    assert natural_order([*texts, "x"]).tolist() == by_definition([*texts, "x"]) != [*by_definition(texts), "x"]
    assert natural_order([]).tolist() == []

from collections import Counter

import pytest


@pytest.fixture
def counts(read, cells):
    """The events under each label of column a, in a table that also has a column b."""

    def counts(path=None, a="a", **keys):
        totals = Counter()
        for (label, _), value in cells(read(path, modes={"a": a, "b": "b"}, **keys)).items():
            totals[label] += value
        return totals

    return counts


@pytest.fixture
def files(save):
    """Text files, each with some cells in a column a."""

    def files(*columns):
        texts = ("a,b\n" + "".join(f'"{cell}",x\n' for cell in cells) for cells in columns)
        return [save(f"{number}.csv", text) for number, text in enumerate(texts)]

    return files

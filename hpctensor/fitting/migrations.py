"""Turns the record of an older checkpoint into one of the current version. No other module knows the older layouts."""

from typing import Any

Record = dict[str, Any]


def migrated(record: Record) -> Record:
    """Returns the record of a fit or a stream in the current layout, whichever version `read_record` found."""
    if record["format_version"] == 1:
        record = _from_version_1(record)
    return record


def _from_version_1(record: Record) -> Record:
    record = record | {"format_version": 2, "settings": _settings_from_version_1(record["settings"])}
    return _stream_from_version_1(record) if "stream" in record else _fit_from_version_1(record)


def _settings_from_version_1(settings: Record) -> Record:
    """Before there was a `prior`, every fit was plain, and `auto` meant equal weights and starts from the marginals."""
    if any(key.partition(".")[0] == "prior" for key in settings):
        return settings
    weights = {key: "equal" for key, value in settings.items() if key.endswith(".weight") and value == "auto"}
    init = {"init": "marginals"} if settings["init"] == "auto" else {}
    return settings | weights | init | {"prior": 0.0, "shrink": 0.0}


def _fit_from_version_1(record: Record) -> Record:
    return record


def _stream_from_version_1(record: Record) -> Record:
    return record

"""Who hears of a stream as it runs."""

from collections.abc import Callable
from dataclasses import dataclass

from hpctensor.fitting.driver import Observer
from hpctensor.streaming.tracker import Report


@dataclass(frozen=True)
class Listener:
    progress: Observer
    report: Callable[[Report], None]
    notify: Callable[[str], None]
    """Hears of rows and files that are left out."""

    def report_all(self, reports: list[Report]) -> None:
        for report in reports:
            self.report(report)

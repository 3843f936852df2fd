"""Sets one tensor's data beside a CP model of them: cell by cell, in sums over any modes, and at the worst cells."""

from hpctensor.observations.cells import Observations
from hpctensor.observations.sums import Groups, slope_of_mean

__all__ = ["Groups", "Observations", "slope_of_mean"]

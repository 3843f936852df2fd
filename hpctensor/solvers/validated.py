"""L-BFGS on a fixed sample of the zeros, judged on another.

Left alone it would learn the sample: the model can grow without limit at the cells that were not drawn.
"""

from dataclasses import replace

from hpctensor.objective.coupled import Objective
from hpctensor.solvers.base import Frozen, State
from hpctensor.solvers.lbfgs import LBFGS
from hpctensor.tensor import Array

_PATIENCE = 10
# Of the objective's height above its floor.
_NEGLIGIBLE_GAIN = 1e-3


class Validated:
    """Its state is the best point by the other sample, with the learner's state and the misses since."""

    def __init__(self, objective: Objective, learner: LBFGS) -> None:
        self.objective, self._learner = objective, learner

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        learning = self._learner.start(memory.arrays["learner"] if memory else x, memory)
        since_best = memory.facts["since_best"] if memory else [learning.point.value]
        return State(self.objective.evaluate(x, with_gradient=False), (learning, since_best))

    def freeze(self, state: State) -> Frozen:
        learning, since_best = state.memory
        frozen = self._learner.freeze(learning)
        return Frozen(frozen.arrays | {"learner": learning.point.x}, frozen.facts | {"since_best": since_best})

    def step(self, state: State) -> State:
        learning, since_best = self._learner.step(state.memory[0]), state.memory[1]
        trial = self.objective.evaluate(learning.point.x, with_gradient=False)
        if trial.value < state.point.value:
            return State(trial, (learning, [learning.point.value]), learning.status)
        state = State(state.point, (learning, [*since_best, learning.point.value]))
        if len(since_best) < _PATIENCE and not learning.status:
            return state
        settled = since_best[0] - learning.point.value <= _NEGLIGIBLE_GAIN * (state.point.value - self.objective.floor)
        return replace(state, status="converged" if settled and learning.status != "stalled" else "stalled")

    def judge(self, state: State, least_gain: float) -> State:
        return replace(state, status="converged") if len(state.memory[1]) == 1 else state

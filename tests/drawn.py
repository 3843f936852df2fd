"""Fits that race on a draw of a tensor's rows or entries."""

import hpctensor as ht


def fit_on(draw, x, rank, **keys):
    """The model and the names of its stages, one of which has to name the draw."""
    stages = []
    model = ht.fit(x, rank, progress=lambda now: stages.append(now.stage), **keys)
    assert any(draw in stage for stage in stages)
    return model, stages


def fit_step_by_step(x, checkpoint, **keys):
    """Stops after each iteration, and resumes. None if it does not finish."""
    for _ in range(40):
        try:
            return ht.fit(x, checkpoint={"path": checkpoint}, time_limit="0s", **keys)
        except ht.Interrupted:
            continue
    return None

"""Summaries as text for people."""

from typing import Any

from hpctensor.words import counted, escaped

_REASONS = {
    "converged": "Converged after {iterations} iterations",
    "max_iterations": "Stopped at the limit of {iterations} iterations (solver.max_iterations)",
    "interrupted": "Interrupted after {iterations} iterations, with no checkpoint to go on from",
    "stalled": "Stalled after {iterations} iterations: no step lowered the objective, though its slope is not zero",
}
_SUMS = {
    "closed form": "exact",
    "listed cells": "exact, over the listed cells",
    "all cells": "exact, with the zeros summed in chunks",
    "fixed sample": "estimated from a fixed sample of the zeros",
}
_MOST_COMPONENTS_SHOWN, _MOST_CELLS_SHOWN = 20, 2


def summary_text(summary: dict[str, Any]) -> str:
    if "forecast" in summary:
        return forecast_text(summary)
    if summary["status"] == "projected":
        shapes = [f"{name}: {' x '.join(map(str, own['shape']))}" for name, own in summary["tensors"].items()]
        return printable([f"A model of rank {summary['rank']} with projected rows", *shapes])
    lines, kind = [], f" ({summary['stream']['losses']})" if "stream" in summary else ""
    for name, tensor in summary["tensors"].items():
        lines += [*_tensor_lines(name, tensor), f"  {_quality(tensor)}{kind}"]
        if "offsets" in tensor:
            lines += [f"  with an offset for each {' and each '.join(tensor['offsets'])}"]
        if "held_out" in tensor:
            held_out = f"{tensor['held_out']:.4g} of held-out {tensor.get('held_out_by', 'cells')}"
            shares = f"{tensor['unexplained']:.4g} of the fitted cells, {held_out}"
            lines += [f"  left unexplained: {shares}"]
    lines += _overlap_lines(summary["overlaps"])
    lines += ["", *_component_lines(summary["components"], list(summary["tensors"]))]
    lines += [f"Warning: {warning['message']}" for warning in summary.get("warnings", [])]
    lines += _stream_lines(summary["stream"]) if "stream" in summary else _solver_lines(summary)
    lines += [
        f"Back end: {summary['backend']} ({summary['hardware']}) on {counted(summary['processes'], 'process', 'es')}.",
        "Seconds: " + ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in summary["seconds"].items()) + ".",
    ]
    return printable(lines + ([f"Saved {summary['output']}"] if "output" in summary else []))


def forecast_text(summary: dict[str, Any]) -> str:
    facts = summary["forecast"]
    season = f"a season of {facts['season']:,}" if facts["season"] > 1 else "no season"
    lines = [f"The next {counted(len(facts['labels']), 'bin')} of {facts['mode']}, with {season}."]
    for name, own in facts["tensors"].items():
        lines += ["", f"{name}: totals, with {facts['coverage']:.0%} intervals"]
        for label, total, low, high in zip(facts["labels"], own["total"], own["low"], own["high"], strict=True):
            interval = "" if low is None else f"  {low:12,.6g} to {high:,.6g}"
            lines += [f"  {label}  {'unknown' if total is None else f'{total:12,.6g}'}{interval}"]
        backtest = own["backtest"]
        lines += [f"  Backtest of {counted(backtest['forecasts'], 'forecast')}"]
        for key, subject in (("totals", "totals"), ("cells", "the model's cells")):
            if errors := backtest[key]:
                lines += [
                    "    error in {}: {forecast:.1%}; of the seasonal mean, {seasonal_mean:.1%}".format(
                        subject, **errors
                    )
                ]
        if backtest["covered"] is not None:
            lines += [f"    totals within their intervals: {backtest['covered']:.0%}"]
    return printable(lines + ([f"Saved {summary['output']}"] if "output" in summary else []))


def slice_text(report: dict[str, Any]) -> str:
    verdict = "warm-up" if report["warmup"] else f"anomaly {_anomaly(report)}"
    if report["local_loss"] is None:
        return printable([f"{report['slice']}  empty" + f"  {verdict}" * bool(report["cause"])])
    return printable([f"{report['slice']}  {report['nonzeros']:7,} cells  loss {report['local_loss']:7.4f}  {verdict}"])


def _anomaly(entry: dict[str, Any]) -> str:
    rows = [
        f"{row['mode']} {row['label']}: {row['observed']:.5g}"
        + ("" if row["expected"] is None else f" for {row['expected']:.4g}")
        for row in entry.get("rows", [])
    ]
    parts = entry.get("cause"), *rows, _cells(entry["cells"])
    return f"{entry['anomaly']:5.1f}  {'; '.join(filter(None, parts))}".rstrip()


def _cells(cells: list[dict[str, Any]]) -> str:
    return "; ".join(
        ", ".join(f"{mode} {label}" for mode, label in cell["labels"].items())
        + f": {cell['value']:.4g} for {cell['expected']:.2g}"
        for cell in cells[:_MOST_CELLS_SHOWN]
    )


def _solver_lines(summary: dict[str, Any]) -> list[str]:
    lines, solver = [], summary["solver"]
    settings = summary.get("penalties", {}) | {
        f"{key} of {name}": value
        for name, own in summary["tensors"].items()
        for key, value in own.get("loss_parameters", {}).items()
    }
    if len(summary["tensors"]) > 1:
        settings["weights"] = {name: own["weight"] for name, own in summary["tensors"].items()}
    if settings:
        lines += ["Settings: " + "; ".join(f"{key} {_numbers(value)}" for key, value in settings.items()) + "."]
    if summary["svd_form"]:
        lines += ["Matrices alone have no unique answer, so the components are in SVD form."]
    choices = ", ".join(f"{key} {value}" for key, value in solver.items() if key not in ("method", "max_iterations"))
    starts = f", from the best of {summary['starts']} starts" if summary["starts"] > 1 else ""
    steps = summary.get("search", [])
    return [
        *lines,
        "",
        *(f"{step['step'].capitalize()}, {step['passes']:.0f} passes: {step['reason']}" for step in steps[:-1]),
        f"{_REASONS[summary['status']].format(**summary)}{starts}. Objective {summary['objective']:.8g}.",
        f"Solver: {solver['method']} ({choices}); {summary['passes']:.0f} passes over the nonzeros.",
    ]


def _numbers(setting: float | dict[str, float]) -> str:
    if isinstance(setting, dict):
        return ", ".join(f"{number:.3g} ({name})" for name, number in setting.items())
    return f"{setting:.3g}"


def _stream_lines(stream: dict[str, Any]) -> list[str]:
    lines = ["", "Most anomalous slices"] if stream["anomalies"] else []
    lines += [f"  {top['slice']}  {_anomaly(top)}" for top in stream["anomalies"][:3]]
    slices = counted(stream["slices"], "slice")
    keys = "decay", "window", "history_weight", "steps", "rate"
    choices = ", ".join(f"{key} {stream[key]}" for key in keys if key in stream)
    lines += [
        "",
        f"Streamed {slices} of {stream['mode']}, {stream['warmup_slices']} in the warm-up. "
        f"Method: {stream['method']} ({choices}).",
    ]
    if "files" in stream:
        passed = len(stream["rejected_files"]) + len(stream.get("duplicate_files", {}))
        lines += [f"Took {counted(stream['files'], 'file')}, and passed over {passed}."]
        lines += [f"  {reason}" for reason in stream["rejected_files"].values()]
        if waiting := list(stream.get("waiting_files", {}).values()):
            lines += [f"  {counted(len(waiting), 'file')} waiting: {waiting[0]}"]
        lines += [f"  {file} repeats {original}" for file, original in stream.get("duplicate_files", {}).items()]
        lines += [f"  {file}: {counted(rows, 'late row')}" for file, rows in stream["late_rows"].items()]
        lines += [f"  {stream['mode']} {label} was refused" for label in stream["rejected_slices"]]
    return lines


def dataset_text(facts: dict[str, Any]) -> str:
    lines = [line for name, tensor in facts["tensors"].items() for line in _tensor_lines(name, tensor)]
    warnings = [f"Warning: {warning['message']}" for warning in facts.get("warnings", [])]
    return printable(lines + _overlap_lines(facts["overlaps"]) + warnings)


def _tensor_lines(name: str, tensor: dict[str, Any]) -> list[str]:
    modes = " x ".join(f"{mode} ({rows:,})" for mode, rows in zip(tensor["modes"], tensor["shape"], strict=True))
    facts = [f"{tensor['nonzeros']:,} nonzeros that add up to {tensor['sum']:,.10g}"]
    if "total_cell_weight" in tensor:
        facts[0] += f" under cell weights, which add up to {tensor['total_cell_weight']:,.10g}"
    elif tensor.get("cell_weights"):
        facts += ["with cell weights"]
    if missing := tensor.get("missing") or tensor.get("listed_missing"):
        facts += [f"{missing:,} cells missing"]
    if tensor.get("absent") == "missing":
        facts += ["unlisted cells are missing"]
    if "grid" in tensor:
        facts += [f"grid {' x '.join(map(str, tensor['grid']))}, largest block {tensor['imbalance']:.2f} of the mean"]
    left_out = ", ".join(f"{rows:,} {cause}" for cause, rows in tensor["left_out"].items())
    return [
        f"{name}: {modes}",
        f"  {'; '.join(facts)}",
        *([f"  rows left out: {left_out}"] if left_out else []),
    ]


def _quality(tensor: dict[str, Any]) -> str:
    if "fit" in tensor:
        return f"fit {tensor['fit']:.5f}"
    unit = "event" if "loss_per_event" in tensor else "nonzero"
    loss = f"{tensor['loss']} loss per {unit} {tensor[f'loss_per_{unit}']:.5f}"
    if "summed_by" not in tensor:
        return loss if tensor["exact"] else f"{loss} (estimated)"
    return f"{loss} ({_SUMS[tensor['summed_by']]}); {tensor['deviance_explained']:.1%} of the deviance explained"


def _overlap_lines(overlaps: dict[str, dict[str, int]]) -> list[str]:
    return [
        f"Labels of {mode} in common: " + ", ".join(f"{name} {count:,}" for name, count in counts.items())
        for mode, counts in overlaps.items()
    ]


def _component_lines(components: list[dict[str, Any]], tensors: list[str]) -> list[str]:
    lines = []
    for number, component in enumerate(components[:_MOST_COMPONENTS_SHOWN], 1):
        width = max(map(len, component["top"]), default=0)
        own = component.get("tensors", tensors)
        where = f", only in {', '.join(own)}" if 0 < len(own) < len(tensors) else ""
        name = f": {component['name']}" if "name" in component else ""
        stability = f", stability {component['stability']:.2f}" if "stability" in component else ""
        lines += [f"Component {number}{name} ({component['share']:.1%}{stability}){where}"]
        for mode, labels in component["top"].items():
            separator = "; " if any("," in str(label) for label in labels) else ", "
            signs = component.get("signs", {}).get(mode, [1] * len(labels))
            signed = [f"{label}{' (-)' * (sign < 0)}" for label, sign in zip(labels, signs, strict=True)]
            lines += [f"  {mode:{width}}  {separator.join(signed)}"]
    hidden = len(components) - _MOST_COMPONENTS_SHOWN
    return lines + ([f"... and {hidden} more, which --json lists."] if hidden > 0 else [])


def printable(lines: list[str]) -> str:
    return "\n".join(map(escaped, lines))

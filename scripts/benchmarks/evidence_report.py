"""The size table and the plot of docs/benchmarks.md, from the runs that scripts/benchmarks/evidence.py has recorded.

python scripts/benchmarks/evidence_report.py [docs/evidence/sizes.jsonl]
"""

import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from measuring import read_jsonl

Points = dict[tuple[str, int, str], tuple[float, list[float]]]  # by method, rank and form: KB, and each seed's score


def get_score(task: str, result: dict[str, float]) -> float:
    return result["loss"] if task == "e2e" else 100 * result["accuracy"]


def format_scores(task: str, scores: list[float]) -> str:
    digits = 3 if task == "e2e" else 1
    return f"{statistics.mean(scores):.{digits}f} ± {(max(scores) - min(scores)) / 2:.{digits}f}"


def collect_points(task: str, runs: list[dict[str, Any]]) -> Points:
    """Of each method's runs, those at the rate that did best on the tuning split."""
    by_method, points = defaultdict(list), {}
    for run in runs:
        by_method[run["method"], run["rank"]].append(run)
    for (method, rank), group in by_method.items():
        rate = min((run for run in group if run["tuning"]), key=lambda run: run["tuning"]["loss"])["rate"]
        chosen = [run for run in group if run["rate"] == rate]
        for form, file in chosen[0]["files"].items():
            scores = [get_score(task, run["files"][form]) for run in chosen]
            points[method, rank, form] = file["bytes"] / 1e3, scores
    return points


def main(path: Path) -> None:
    runs = read_jsonl(path)
    sizes = [run for run in runs if run["study"] == "sizes"]
    tasks = {
        task: collect_points(task, [run for run in sizes if run["task"] == task])
        for task in sorted({x["task"] for x in sizes})
    }
    print(f"| method | file | {' | '.join(tasks)} |\n|---|---|{'---|' * len(tasks)}")
    for key in dict.fromkeys(key for points in tasks.values() for key in points):
        cells = [
            f"{format_scores(t, group[key][1])} ({group[key][0]:,.0f} KB)" if key in group else ""
            for t, group in tasks.items()
        ]
        print(f"| {key[0]}{f' r={key[1]}' * bool(key[1])} | {key[2]} | {' | '.join(cells)} |")
    plot_points(tasks, path.with_name("sizes.png"))


def plot_points(tasks: dict[str, Points], path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    methods = sorted({method for points in tasks.values() for method, _, _ in points})
    for axes, (task, points) in zip(figure.subplots(2, 2).flat, tasks.items(), strict=False):
        for (method, _, form), (size, scores) in points.items():
            mean, is_saved = statistics.mean(scores), form == "saved"
            style = {"color": f"C{methods.index(method)}", "marker": "o", "mfc": None if is_saved else "white"}
            spread = [[max(0, mean - min(scores))], [max(0, max(scores) - mean)]]
            axes.errorbar(size, mean, spread, label=method if is_saved else None, **style)
        axes.set(title=task, xscale="log", xlabel="file (KB)", ylabel="loss" if task == "e2e" else "accuracy (%)")
        axes.tick_params(which="minor", labelbottom=False)
        axes.set_xlim(*((50, 20_000) if task == "e2e" else (10, 300)))
    handles, labels = figure.axes[0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside right center", title="filled: as saved\nhollow: rounded")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "docs/evidence/sizes.jsonl"))

"""The results of a run, as Markdown and as a chart."""

import math
import statistics

from benchmarks.losses.contenders import CONTENDERS

PEERS = [key for key, contender in CONTENDERS.items() if contender.is_peer]
OURS = [key for key, contender in CONTENDERS.items() if not contender.is_peer]


def fastest(result, keys):
    timed = [entry for entry in result["entries"] if entry["contender"] in keys and "ms" in entry]
    return min(timed, key=lambda entry: entry["ms"], default=None)


def ratio(result, theirs, ours):
    slow, quick = fastest(result, theirs), fastest(result, ours)
    return slow and quick and slow["ms"] / quick["ms"]


def figure(value):
    """Three significant digits, with no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}" if value else "0"


def times(value):
    return f"{value:.2f}×" if value else ""


def table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(result, key, show):
    if entry := fastest(result, [key]):
        return show(entry)
    failures = [entry["failure"] for entry in result["entries"] if entry["contender"] == key]
    if not failures:
        return ""
    return failures[0] if failures[0].startswith(("over ", "not installed")) else "fails"


def by_contender(run, keys, show, more=()):
    """A table with a row for each workload. `more` has `(title, function of a result)`."""
    rows = [
        [f"`{name}`", *(cell(result, key, show) for key in keys), *(f(result) for _, f in more)]
        for name, result in run["workloads"].items()
    ]
    return table(["workload", *(CONTENDERS[k].title for k in keys), *(t for t, _ in more)], rows)


def share(result, peak):
    entry = fastest(result, ["unchanged"])
    return f"{1e3 * result['flops'] / peak / entry['ms']:.0%}" if entry else ""


def compile_seconds(entry):
    return f"{entry['first']['cpu']:.1f} / {entry['cached']['cpu']:.1f}"


def memory(entry):
    return "{step:,.0f} / {process:,.0f}".format(**entry["megabytes"]) if entry["megabytes"] else ""


def means(run):
    for label, theirs, ours in (
        ("gradgrad's best form against the fastest peer", PEERS, OURS),
        ("the unchanged loss against the fastest peer", PEERS, ["unchanged"]),
        ("the unchanged loss against eager", ["eager"], ["unchanged"]),
    ):
        ratios = {name: ratio(result, theirs, ours) for name, result in run["workloads"].items()}
        if known := {name: value for name, value in ratios.items() if value}:
            behind = ", ".join(f"`{name}`" for name, value in known.items() if value < 1)
            yield (
                f"- Geometric mean of {label}: **{times(statistics.geometric_mean(known.values()))}"
                f"** over {len(known)} of {len(ratios)} workloads; behind on {behind or 'none'}."
            )


def notes(run):
    """Each form's time, where there was a choice, and each failure."""
    for name, result in run["workloads"].items():
        for key in run["contenders"]:
            outcomes = [
                f"{entry['form']} {entry.get('failure') or figure(entry['ms']) + ' ms'}".strip()
                for entry in result["entries"]
                if entry["contender"] == key and (entry["form"] or "failure" in entry)
            ]
            if outcomes:
                yield f"- `{name}`, {CONTENDERS[key].title}: {'; '.join(outcomes)}"


def markdown(run):
    keys = run["contenders"]
    more = [
        ("limit", lambda result: figure(1e3 * result["flops"] / run["peak"])),
        ("unchanged, share of the limit", lambda result: share(result, run["peak"])),
        ("unchanged against eager", lambda result: times(ratio(result, ["eager"], ["unchanged"]))),
        ("best against fastest peer", lambda result: times(ratio(result, PEERS, OURS))),
    ]
    versions = ", ".join(f"{name} {release}" for name, release in run["versions"].items())
    parts = [
        f"{run['processor']}, {run['threads']} threads, float32, {run['malloc']}. {versions}.",
        "### Milliseconds a step",
        by_contender(run, keys, lambda entry: figure(entry["ms"]), more),
        "The limit is the matrix products of the uncompiled step (the rewritten one, if it has "
        f"fewer) at the cores' measured peak of multiply-adds, {run['peak'] / 1e9:.0f} GFLOP/s.",
        "\n".join(means(run)),
        "### CPU seconds to the end of the first step: empty cache / filled cache",
        by_contender(run, [key for key in keys if CONTENDERS[key].compiles], compile_seconds),
        "### Peak megabytes during a step: above the resting process / the whole process",
        by_contender(run, keys, memory),
        "### Forms and failures",
        "\n".join(notes(run)),
    ]
    return "\n\n".join(parts) + "\n"


COLOURS = {
    "make_fx": "#b8b8b8",
    "func": "#7d7d7d",
    "jax": "#e0a030",
    "unchanged": "#6db1e8",
    "operators": "#14569c",
}


def chart(run, path):
    """Each contender's speed as a multiple of eager PyTorch's."""
    from matplotlib.figure import Figure

    keys, names = [key for key in run["contenders"] if key in COLOURS], list(run["workloads"])
    picture = Figure(figsize=(8, 1.4 + 0.13 * len(names) * (len(keys) + 1)), layout="constrained")
    axes = picture.subplots()
    for offset, key in enumerate(keys):
        speeds = [ratio(result, ["eager"], [key]) or 0 for result in run["workloads"].values()]
        places = [row + (offset + 1) / (len(keys) + 1) - 0.5 for row in range(len(names))]
        bars = axes.barh(
            places, speeds, 1 / (len(keys) + 1), color=COLOURS[key], label=CONTENDERS[key].title
        )
        labels = [
            f"{speed:.1f}×" if speed else cell(result, key, lambda entry: "")
            for speed, result in zip(speeds, run["workloads"].values(), strict=True)
        ]
        axes.bar_label(bars, labels, padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel="speed as a multiple of eager PyTorch's")
    axes.spines[["top", "right"]].set_visible(False)
    picture.legend(loc="outside upper center", ncols=3, frameon=False)
    picture.savefig(path, dpi=130)

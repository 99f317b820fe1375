"""The chart of the jobs: a bar for each, from level with the best peer to feedline's ratio."""

from pathlib import Path

from benchmarks.support.standings import Race, standings

AHEAD, LEVEL, BEHIND = "#1b6ca8", "#8a8a8a", "#d1603d"
NOISE = 1.05  # Runs differ by more than this, so a ratio within it is drawn as level.


def _colour(ratio: float) -> str:
    if ratio > NOISE:
        return AHEAD
    return BEHIND if ratio < 1 / NOISE else LEVEL


def draw(races: list[Race], *paths: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    jobs = standings([race for race in races if race.is_job])
    rows = [standing for standing in jobs if standing.ours.name == "feedline" and standing.ratio()]
    if not rows:
        return
    ratios = [standing.ratio() for standing in rows]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(8.5, 0.7 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    # On a scale of ratios, half as fast is as far from level as twice as fast.
    axes.set_xscale("log", base=2)
    for place, (standing, ratio) in enumerate(zip(rows, ratios)):
        axes.barh(place, ratio - 1, 0.7, left=1, color=_colour(ratio))
        rival = standing.rival()
        text = f"{ratio:.2f}x {'a plain loop' if rival.role == 'plain' else rival.name}"
        axes.annotate(text, (max(ratio, 1), place), (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    ticks = [2.0**power for power in range(-4, 6)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xlim(min(0.5, min(ratios) / 1.1), max(2, *ratios) * 2)
    axes.set_yticks(range(len(rows)), [standing.label for standing in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel("feedline's throughput, as a multiple of the best peer's")
    axes.spines[["top", "right", "left"]].set_visible(False)
    for path in paths:
        figure.savefig(path, dpi=120, bbox_inches="tight", metadata={"Date": None, "Creator": None})

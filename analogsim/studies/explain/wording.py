"""An explanation as sentences and tables, for a terminal or a report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from analogsim.studies.explain.attribution import Attribution, Estimates
from analogsim.studies.statistics import Estimate
from analogsim.studies.tables import Table, interval_text

if TYPE_CHECKING:
    from analogsim.studies.explain.explanation import Explanation, TwinCheck

TITLES = {"accuracy": "accuracy", "rmse": "RMS error", "loss": "loss", "error": "output error"}
TITLES |= {"metric": "metric"}

_CLOSE_SHARE = 0.8
_NOTABLE_CLIPPING, _LOW_DRIVE = 0.001, 0.25


class Topic(NamedTuple):
    heading: str
    text: str
    table: Table


def answer(found: "Explanation") -> str:
    sentences = [_outcome(found)]
    if found.twin is not None:
        sentences.append(_twin_verdict(found, found.twin))
    if found.sources is None or found.by_layer is None:
        name = max(found.layers, key=lambda each: found.layers[each].error)
        error = _percent(found.layers[name].error)
        sentences.append(f"The board's largest error, {error}, is in {_layer(name)}.")
    elif not found.sources.parts:
        sentences.append("The profile states nothing that could cause a loss.")
    else:
        sentences += _causes(found, found.sources, found.by_layer)
    return " ".join(sentences + _clipping(found))


def what_varied(found: "Explanation") -> str:
    board = (
        f"The board's score is over {found.board_passes} passes of one write, so its interval "
        "covers read noise and not write noise. "
    )
    simulated = (
        f"Intervals are 95%, over {found.trials} paired trials that each redraw the noise of this "
        f"one {'twin' if found.twin else 'chip'}; a number without one did not vary. "
    )
    return (
        board * bool(found.board_passes)
        + simulated * bool(found.trials)
        + "Nothing covers other chips, other trainings, or "
        + (f"rows other than these {found.rows:,}." if found.rows else "other data.")
    )


def topics(found: "Explanation") -> dict[str, Topic]:
    """Those that apply, of "score", "sources", "by_layer", "screened", "layers" and "twin"."""
    rows = {"test": "test rows", "train": "training rows"}.get(found.split, "rows")
    sense = "higher" if found.measures[0].higher_is_better else "lower"
    meanings = {
        "metric": f"The metric is your own, and {sense} is better.",
        "loss": "The loss is the one that training lowers, for each row.",
        "error": "Output error is the RMS distance of the network's outputs from the ideal ones, "
        "as a share of their size.",
    }
    text = " ".join(meaning for name, meaning in meanings.items() if name in found.ideal)
    heading = f"Scores on {found.rows:,} {rows}" if found.rows else "Scores"
    shown = {"score": Topic(heading, text, _score_rows(found))}
    where = f", on the twin {found.twin.profile.name}" if found.twin else ""
    for key, noun in ("sources", "source"), ("by_layer", "layer"):
        parts = getattr(found, key)
        if parts and parts.parts and (noun == "source" or len(found.layers) > 1):
            text = (
                f'"Alone" is what is lost with only that {noun} at fault, and "won back" what is '
                "regained when only it is made ideal. Below zero, it helps. The order is by "
                f"{TITLES[parts.ranked_by]}{', with those that help last' * bool(parts.helpful)}."
            )
            shown[key] = Topic(f"Loss by {noun}{where}", text, _part_rows(found, parts, noun))
    if found.screened and found.by_layer:
        text = (
            f"Each of the {len(found.screened)} layers was first tried alone, in one trial with "
            f"draws of its own. The worst {len(found.by_layer.parts)} went on to the trials above."
        )
        shown["screened"] = Topic(f"Every layer alone{where}", text, _screened_rows(found))
    text = (
        "Error is each layer's own, given ideal inputs. Drive is the share of full scale that a "
        "vector's largest input gets. Reruns, for each vector, are at half the size after a clip."
    )
    shown["layers"] = Topic("Error and clipping", text, _layer_rows(found))
    if found.twin is not None:
        text = (
            "Each layer of both is given the same inputs. A right twin's gap is that between two "
            "of its own runs. All are RMS, as shares of the ideal outputs."
        )
        shown["twin"] = Topic("The board against its twin", text, _gap_rows(found, found.twin))
    return shown


def _outcome(found: "Explanation") -> str:
    metric = found.measures[0]
    name, on = "the " * (metric.name == "metric") + TITLES[metric.name], f"on {found.chip}"
    on += f" after {found.age_s:g} s" if found.age_s else ""
    ideal = _value(metric.name, found.ideal[metric.name])
    score = _value(metric.name, found.score[metric.name].mean)
    if metric.is_harm(found.lost):
        verb = "falls" if metric.higher_is_better else "rises"
        return _capital(f"{name} {verb} from {ideal} in ideal arithmetic to {score} {on}.")
    verdict = "it is better on the chip" if metric.is_help(found.lost) else "little or no loss"
    if metric.name == "metric" and metric.is_help(found.lost):
        verdict += f", given higher_is_better={metric.higher_is_better}"
    if found.lost[metric.name].mean >= metric.least > 0:
        verdict = "too few trials to tell that from chance"
    return _capital(f"{name} is {ideal} in ideal arithmetic and {score} {on}: {verdict}.")


def _causes(found: "Explanation", sources: Attribution, layers: Attribution) -> list[str]:
    sentences, metric = [], found.measures[0].name
    if (cause := found.cause) is not None:
        by, (alone, won_back) = sources.ranked_by, sources.parts[cause]
        if by == metric:
            text = (
                f"The largest cause is {cause}: alone it costs {_change(by, alone)}, and removing "
                f"it wins back {_change(by, won_back)}"
            )
        else:
            text = f"{cause} disturbs the outputs most, by {_percent(alone[by].mean)}"
            if found.measures[0].is_harm(sources.lost):
                text = f"No one source clearly accounts for that; {text}"
        if close := _close_behind(sources):
            text += f"; {listed(close)} {'are' if close[1:] else 'is'} close behind"
        sentences.append(_capital(text + "."))
    if len(found.layers) > 1 and found.worst_layer and cause:
        worst = [_layer(name) for name in (found.worst_layer, *_close_behind(layers))]
        verb = "do about as much harm as each other" if worst[1:] else "does the most harm"
        sentences.append(_capital(f"{listed(worst)} {verb}."))
        by = layers.ranked_by
        if layers.rest and layers.rest.both(by) > layers.parts[found.worst_layer].both(by):
            sentences.append(f"The harm is widely spread: {_rest(found)} together do more.")
    for name in sources.helpful:
        won_back = sources.parts[name].won_back
        by = next(each.name for each in found.measures if each.is_help(won_back))
        amount = _change(by, won_back).removeprefix("-")
        if by == metric or found.trained_here:
            sentences.append(f"Removing {name} would make the {TITLES[by]} worse, by {amount}.")
    if sources.helpful and found.trained_here:
        sentences.append("A network that is trained on a chip learns its errors, and needs them.")
    return sentences


def _close_behind(found: Attribution) -> list[str]:
    """The parts whose harm is nearly the worst one's, or cannot be told from it."""
    first, *rest = (
        (name, Estimate(*map(sum, zip(*(view[found.ranked_by] for view in part), strict=True))))
        for name, part in found.parts.items()
        if name not in found.helpful
    )
    top = first[1]
    near = (n for n, own in rest if own.mean >= _CLOSE_SHARE * top.mean or own.high >= top.low > 0)
    return list(near)[:2]


def _twin_verdict(found: "Explanation", twin: "TwinCheck") -> str:
    assert found.sources is not None
    metric = found.measures[0].name
    gives = f"Its twin gives {_value(metric, found.sources.score[metric].mean)}"
    if twin.is_trusted:
        return f"{gives}, and matches it in every layer."
    differing = list(map(_layer, twin.differing))
    faults = [f"differs from it in {listed(differing)}"] if differing else []
    faults += ["is marked as a poor fit"] * bool(twin.profile.caution)
    return f"{gives}, but {listed(faults)}, so what follows may hold for the twin alone."


def _clipping(found: "Explanation") -> list[str]:
    rates = [
        (getattr(layer.clipped, kind), kind, _layer(name))
        for name, layer in found.layers.items()
        for kind in ("weights", "inputs", "outputs")
    ]
    rate, kind, name = max(rates)
    sentences = [f"In {name}, {_percent(rate)} of the {kind} clip."] * (rate >= _NOTABLE_CLIPPING)
    drive, name = min((each.clipped.drive, _layer(name)) for name, each in found.layers.items())
    if drive < _LOW_DRIVE:
        sentences.append(
            f"Inputs to {name} get only {_percent(drive)} of full scale, which magnifies rounding, "
            "offsets and output noise."
        )
    return sentences


def _score_rows(found: "Explanation") -> Table:
    columns = {"on the board" if found.board_passes else "on the chip": found.score}
    if found.twin and found.sources:
        columns["on its twin"] = found.sources.score
    return [["", "ideal", *columns]] + [
        [
            TITLES[name],
            _value(name, ideal),
            *(_score(name, each[name]) for each in columns.values()),
        ]
        for name, ideal in found.ideal.items()
    ]


def _part_rows(found: "Explanation", parts: Attribution, noun: str) -> Table:
    scores, has_error = [name for name in found.ideal if name != "error"], "error" in found.ideal

    def row(name: str, alone: Estimates, won_back: Estimates | None = None) -> list[str]:
        cells = [name]
        for by in scores:
            cells += [_harm(by, alone[by]), _harm(by, won_back[by]) if won_back else ""]
        if has_error:
            cells.append("" if alone is parts.interaction else _percent(alone["error"].mean))
        return cells

    units = ["points" if name == "accuracy" else TITLES[name] for name in scores]
    views = [f"{unit} {view}" for unit in units for view in ("alone", "won back")]
    return [
        [noun, *views, *["output error alone"] * has_error],
        *(row(name, *part) for name, part in parts.parts.items()),
        *([row(_rest(found), *parts.rest)] if parts.rest else []),
        row("interaction", parts.interaction),
        row("all together", parts.lost),
    ]


def _screened_rows(found: "Explanation") -> Table:
    assert found.screened is not None
    return [["layer", *(f"{TITLES[name]} alone" for name in found.ideal)]] + [
        [name, *(_percent(x) if by == "error" else f"{x:z.3g}" for by, x in lost.items())]
        for name, lost in found.screened.items()
    ]


def _layer_rows(found: "Explanation") -> Table:
    clipped = [f"{kind} clipped" for kind in ("weights", "inputs", "outputs")]
    return [["layer", "inputs x outputs", "error", *clipped, "reruns", "drive"]] + [
        [
            name,
            f"{layer.inputs} x {layer.outputs}",
            *map(_percent, (layer.error, *layer.clipped[:3])),
            f"{layer.clipped.reruns:.2g}",
            _percent(layer.clipped.drive),
        ]
        for name, layer in found.layers.items()
    ]


def _gap_rows(found: "Explanation", twin: "TwinCheck") -> Table:
    return [["layer", "board's error", "twin's error", "gap", "a right twin's gap", "verdict"]] + [
        [
            name,
            *map(_percent, (found.layers[name].error, gap.twin_error, gap.gap, gap.noise)),
            "DIFFERS" if gap.differs else "matches",
        ]
        for name, gap in twin.gaps.items()
    ]


def _score(measure: str, score: Estimate) -> str:
    if score.low == score.high:
        return _value(measure, score.mean)
    if measure == "accuracy":
        return interval_text(score.mean, max(score.low, 0), min(score.high, 1), "{:.1%}")
    return interval_text(*score, "{:.2%}" if measure == "error" else None)


def _harm(measure: str, harm: Estimate) -> str:
    form, scale = ("{:z.2f}", 100) if measure == "accuracy" else ("{:z.4f}", 1)
    form = "{:z.3g}" if measure in ("rmse", "metric") else form
    margin = scale * (harm.high - harm.mean)
    return form.format(scale * harm.mean) + (f"±{form.format(margin)}" if margin else "")


def _change(measure: str, change: Estimates) -> str:
    mean = change[measure].mean
    return f"{100 * mean:z.1f} points" if measure == "accuracy" else f"{mean:z.3g}"


def _value(measure: str, value: float) -> str:
    return f"{value:.1%}" if measure in ("accuracy", "error") else f"{value:.4g}"


def _percent(share: float) -> str:
    return f"{100 * share:.{3 if share >= 0.1 else 2}g}%" if share >= 1e-6 else "0%"


def _layer(name: str) -> str:
    return name if name.startswith("layer ") else f"layer {name}"


def _rest(found: "Explanation") -> str:
    assert found.by_layer is not None
    return f"the other {len(found.layers) - len(found.by_layer.parts)} layers"


def listed(names: Sequence[str]) -> str:
    shown = [*names[:4], f"{len(names) - 4} more"] if len(names) > 5 else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]

"""A DataLoader's state as plain data.

Format 2 adds to format 1 what the random draws need: each worker's record, or without workers the generators of the
user's process. A dataset's or a sampler's own `state_dict` is stored as it was given.
"""

import copy
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from feedline.engine.checkpoint import check_format, damaged, saved_count
from feedline.torch import randomness
from feedline.torch.checkpoint import Checkpoint, Course, InlineLog, Mark, Seed
from feedline.torch.dataset_state import OWN, OWN_BEFORE, State
from feedline.torch.moments import Moment
from feedline.torch.replay import Anchor, Record
from feedline.torch.sampling import Tally

FORMAT = 2

_KIND = "feedline.torch.DataLoader"
_OWNS = (OWN, OWN_BEFORE)


def to_json(saved: Checkpoint) -> dict[str, Any]:
    mark, course = saved.mark, saved.mark.course
    times = [saved.now, *filter(None, (course.opened, course.begun) if course else ())]
    has_records = mark.workers and not (course and course.is_of_format_1)
    is_stream = saved.outline["dataset"] == "iterable"
    return {
        "kind": _KIND,
        "format": FORMAT,
        "loader": dict(saved.outline),
        "rank": saved.rank,
        "passes": saved.passes,
        "position": mark.position,
        "skipped": mark.skipped,
        "pass": course and _course_to_json(course, mark.position),
        "pipeline": copy.deepcopy(mark.pipeline),
        "seed": saved.seed and list(saved.seed),
        "epochs": [dict(moment.epochs) for moment in times],
        "samplers": [copy.deepcopy(moment.samplers) for moment in times],
        "origins": dict(saved.origins),
        # The states of one generator are much alike, so together they pack to little more than one.
        "generators": {
            path: randomness.pack([moment.generators.get(path) for moment in times]) for path in saved.now.generators
        },
        "dataset": _own_to_json(mark.own),
        "workers": [_record_to_json(record, is_stream) for record in mark.workers or ()] if has_records else None,
        "turn": mark.turn,
    }


def from_json(state: Mapping[str, Any]) -> Checkpoint:
    check_format(state, _KIND, FORMAT)
    try:
        if state["format"] == 1:
            state = _from_format_1(state)
        now, *earlier = _moments_from_json(state)
        mark = Mark(
            course=state["pass"] and _course_from_json(state["pass"], *earlier),
            position=saved_count(state["position"]),
            pipeline=copy.deepcopy(state["pipeline"]),
            skipped=saved_count(state["skipped"]),
            own=_own_from_json(state["dataset"]),
            workers=state["workers"] and [_record_from_json(record) for record in state["workers"]],
            turn=saved_count(state["turn"]),
        )
        rank, passes = saved_count(state["rank"]), saved_count(state["passes"])
        seed = state["seed"] and Seed(*state["seed"])
        return Checkpoint(dict(state["loader"]), rank, passes, seed, dict(state["origins"]), now, mark)
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        raise damaged(error) from None


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    is_stream = state["loader"]["dataset"] == "iterable"
    course = state["pass"] and {**state["pass"], "of_format_1": is_stream, "inline": randomness.pack([None, [], []])}
    return {**state, "pass": course, "skipped": 0, "dataset": None, "workers": None, "turn": 0}


def _course_to_json(course: Course, position: int) -> dict[str, Any]:
    tally, log = course.tally, course.inline
    read_ahead = [[number, states] for number, states in log.read_ahead.items() if number >= position]
    return {
        "workers": course.workers,
        "new_seed": course.new_seed,
        "number": course.number,
        "of_format_1": course.is_of_format_1,
        "split": course.split,
        "keys": [tally.drawn, tally.ended, tally.first, randomness.pack(tally.ahead_of(position))],
        "inline": randomness.pack([log.first, log.starts, read_ahead]),
    }


def _course_from_json(saved: Mapping[str, Any], opened: Moment, begun: Moment | None = None) -> Course:
    drawn, ended, first_keys, ahead = saved["keys"]
    first_batch, starts, read_ahead = randomness.unpack(saved["inline"])
    return Course(
        workers=saved_count(saved["workers"]),
        new_seed=saved["new_seed"],
        opened=opened,
        begun=begun,
        number=saved["number"],
        tally=Tally(saved_count(drawn), ended, first_keys, randomness.unpack(ahead)),
        inline=InlineLog(first_batch, starts, dict(read_ahead)),
        is_of_format_1=saved["of_format_1"],
        split=saved["split"],
    )


def _moments_from_json(state: Mapping[str, Any]) -> list[Moment]:
    times = zip(state["epochs"], copy.deepcopy(state["samplers"]), strict=True)
    found = [Moment({}, dict(epochs), dict(samplers)) for epochs, samplers in times]
    for path, text in state["generators"].items():
        for moment, generator in zip(found, randomness.unpack(text), strict=True):
            if generator is not None:  # a sampler may make its generator when it is first read
                moment.generators[path] = generator
    return found


def _record_to_json(record: Record, is_stream: bool) -> dict[str, Any]:
    """The state that a resumed worker starts from; and for a stream, the one from before the pass."""
    anchor = Anchor(record.made, record.state) if record.has_ended else record.anchor_to_resume_from()
    states = [anchor.state, record.opened] if is_stream and record.made else [anchor.state]
    return {
        "made": record.made,
        "ended": record.has_ended,
        "digest": None if anchor.made == record.made else record.digest,
        "lost": record.lost,
        "anchor": anchor.made,
        "generators": randomness.pack([_without_own(state) for state in states]),
        "dataset": [[_own_to_json(state.get(name)) for name in _OWNS] for state in states],
    }


def _record_from_json(saved: Mapping[str, Any]) -> Record:
    pairs = zip(randomness.unpack(saved["generators"]), saved["dataset"], strict=True)
    states = [generators | dict(zip(_OWNS, map(_own_from_json, owns))) for generators, owns in pairs]
    anchor, lost = Anchor(saved_count(saved["anchor"]), states[0]), saved["lost"]
    made, has_ended = saved_count(saved["made"]), bool(saved["ended"])
    return Record(made, states[0], states[-1], anchor, anchor, has_ended, saved["digest"], lost, lost)


def _without_own(state: State) -> State:
    return {path: each for path, each in state.items() if path not in _OWNS}


def _own_to_json(own: bytes | None) -> Any:
    return own and pickle.loads(own)  # pickled by this program, a moment ago


def _own_from_json(saved: Any) -> bytes | None:
    return None if saved is None else pickle.dumps(list(saved))

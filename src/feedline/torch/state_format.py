"""A DataLoader's state as plain data.

Format 2 adds to format 1 what the random draws need: each worker's record, or without workers the generators of the
user's process. A dataset's or a sampler's own `state_dict` is stored as it was given.
"""

import copy
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from feedline.checksums import checksum_of, expect_unchanged
from feedline.engine import check_format, damaged, saved_count
from feedline.torch import stored
from feedline.torch.checkpoint import Checkpoint, InlineLog, PassRecord, SavePoint, Seed
from feedline.torch.dataset_state import OWN, OWN_BEFORE, PASSES_SINCE, State
from feedline.torch.replay import RestorePoint, WorkerRecord
from feedline.torch.sampler_states import SamplerState
from feedline.torch.sampling import KeyLog

FORMAT = 2

_KIND = "feedline.torch.DataLoader"
_OWNS = (OWN, OWN_BEFORE)
_FOR_LATER_PASSES = (OWN_BEFORE, PASSES_SINCE)  # of a persistent worker
_PLAIN = (
    "rank",
    "passes",
    "position",
    "skipped",
    "pass",
    "pipeline",
    "seed",
    "epochs",
    "origins",
    "generators",
    "turn",
    "lost",
)


def to_json(saved: Checkpoint) -> dict[str, Any]:
    point, pass_record = saved.point, saved.point.pass_record
    times = [saved.now, *filter(None, (pass_record.opened, pass_record.begun) if pass_record else ())]
    has_records = point.workers and not (pass_record and pass_record.is_of_format_1)
    is_stream = saved.outline["dataset"] == "iterable"
    state = {
        "kind": _KIND,
        "format": FORMAT,
        "loader": dict(saved.outline),
        "rank": saved.rank,
        "passes": saved.passes,
        "position": point.position,
        "skipped": point.skipped,
        "pass": pass_record and _pass_to_json(pass_record, point.position),
        "pipeline": copy.deepcopy(point.pipeline),
        "seed": saved.seed and list(saved.seed),
        "epochs": [dict(sampler_state.epochs) for sampler_state in times],
        "samplers": [copy.deepcopy(sampler_state.samplers) for sampler_state in times],
        "origins": dict(saved.origins),
        # The states of one generator are much alike, so together they pack to little more than one.
        "generators": {
            path: stored.pack([sampler_state.generators.get(path) for sampler_state in times])
            for path in saved.now.generators
        },
        "dataset": _own_to_json(point.own),
        "workers": [_record_to_json(record, is_stream) for record in point.workers or ()] if has_records else None,
        "turn": point.turn,
        "lost": saved.lost,
    }
    return {**state, "checksum": checksum_of(_covered(state))}


def _covered(state: Mapping[str, Any]) -> object:
    """What the checksum is of. The user's own `state_dict`s may hold anything, so only their places count."""

    def places(own: Any) -> int | None:
        return None if own is None else len(own)

    workers = state["workers"] and [
        {**record, "dataset": [list(map(places, owns)) for owns in record["dataset"]]} for record in state["workers"]
    ]
    return [[state[name] for name in _PLAIN], workers, places(state["dataset"]), list(map(sorted, state["samplers"]))]


def from_json(state: Mapping[str, Any]) -> Checkpoint:
    check_format(state, _KIND, FORMAT)
    try:
        if state["format"] == 1:
            state = _from_format_1(state)
        expect_unchanged(state, _covered(state))
        now, *earlier = _sampler_states_from_json(state)
        point = SavePoint(
            pass_record=state["pass"] and _pass_from_json(state["pass"], *earlier),
            position=saved_count(state["position"]),
            pipeline=copy.deepcopy(state["pipeline"]),
            skipped=saved_count(state["skipped"]),
            own=_own_from_json(state["dataset"]),
            workers=state["workers"] and [_record_from_json(record) for record in state["workers"]],
            turn=saved_count(state["turn"]),
        )
        rank, passes = saved_count(state["rank"]), saved_count(state["passes"])
        seed = state["seed"] and Seed(*state["seed"])
        return Checkpoint(dict(state["loader"]), rank, passes, seed, dict(state["origins"]), now, point, state["lost"])
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        raise damaged(error) from None


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    is_stream = state["loader"]["dataset"] == "iterable"
    pass_record = state["pass"] and {
        **state["pass"],
        "of_format_1": is_stream,
        "inline": stored.pack([None, [], []]),
        "number": state["passes"] if state["pass"]["number"] is None else state["pass"]["number"],
    }
    return {**state, "pass": pass_record, "skipped": 0, "dataset": None, "workers": None, "turn": 0, "lost": None}


def _pass_to_json(pass_record: PassRecord, position: int) -> dict[str, Any]:
    key_log, log = pass_record.key_log, pass_record.inline
    read_ahead = [[number, states] for number, states in log.read_ahead.items() if number >= position]
    return {
        "workers": pass_record.workers,
        "new_seed": pass_record.new_seed,
        "number": pass_record.number,
        "of_format_1": pass_record.is_of_format_1,
        "split": pass_record.split,
        "keys": [key_log.drawn, key_log.ended, key_log.first, stored.pack(key_log.ahead_of(position))],
        "inline": stored.pack([log.first, log.starts, read_ahead]),
    }


def _pass_from_json(saved: Mapping[str, Any], opened: SamplerState, begun: SamplerState | None = None) -> PassRecord:
    drawn, ended, first_keys, ahead = saved["keys"]
    first_batch, starts, read_ahead = stored.unpack(saved["inline"])
    return PassRecord(
        workers=saved_count(saved["workers"]),
        new_seed=saved["new_seed"],
        opened=opened,
        begun=begun,
        number=saved["number"],
        key_log=KeyLog(saved_count(drawn), ended, first_keys, stored.unpack(ahead)),
        inline=InlineLog(first_batch, starts, dict(read_ahead)),
        is_of_format_1=saved["of_format_1"],
        split=saved["split"],
    )


def _sampler_states_from_json(state: Mapping[str, Any]) -> list[SamplerState]:
    times = zip(state["epochs"], copy.deepcopy(state["samplers"]), strict=True)
    found = [SamplerState({}, dict(epochs), dict(samplers)) for epochs, samplers in times]
    for path, text in state["generators"].items():
        for sampler_state, generator in zip(found, stored.unpack(text), strict=True):
            if generator is not None:  # a sampler may make its generator when it is first read
                sampler_state.generators[path] = generator
    return found


def _record_to_json(record: WorkerRecord, is_stream: bool) -> dict[str, Any]:
    """The state that a resumed worker starts from; and for a stream, the one from before the pass."""
    restore_point = RestorePoint(record.made, record.state) if record.has_ended else record.point_to_resume_from()
    states = [restore_point.state, record.opened] if is_stream and record.made else [restore_point.state]
    if len(states) > 1 and record.state.get(OWN_BEFORE):
        # A resumed worker sends no update for the batches that it makes again, and its stream may end in those.
        states.append({name: record.state[name] for name in _FOR_LATER_PASSES})
    return {
        "made": record.made,
        "ended": record.has_ended,
        "digest": None if restore_point.made == record.made else record.digest,
        "lost": record.lost,
        "anchor": restore_point.made,
        "generators": stored.pack([_without_own(state) for state in states]),
        "dataset": [[_own_to_json(state.get(name)) for name in _OWNS] for state in states],
    }


def _record_from_json(saved: Mapping[str, Any]) -> WorkerRecord:
    pairs = zip(stored.unpack(saved["generators"]), saved["dataset"], strict=True)
    states = [generators | dict(zip(_OWNS, map(_own_from_json, owns))) for generators, owns in pairs]
    restore_point, lost = RestorePoint(saved_count(saved["anchor"]), states[0]), saved["lost"]
    made, has_ended = saved_count(saved["made"]), bool(saved["ended"])
    latest = states[0]
    if len(states) > 2:
        for_later = states.pop()
        latest = latest | {name: for_later[name] for name in _FOR_LATER_PASSES}
    return WorkerRecord(made, latest, states[-1], restore_point, restore_point, has_ended, saved["digest"], lost, lost)


def _without_own(state: State) -> State:
    return {path: each for path, each in state.items() if path not in _OWNS}


def _own_to_json(own: bytes | None) -> Any:
    return own and pickle.loads(own)  # pickled by this program, a moment ago


def _own_from_json(saved: Any) -> bytes | None:
    return None if saved is None else pickle.dumps(list(saved))

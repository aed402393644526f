"""Reading a run."""

import copy
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedworth import files, progress
from fedworth.clients import Client, in_order
from fedworth.errors import FedworthError, refusing, whole_number
from fedworth.run import manifest
from fedworth.run.checked_file import CheckedFile
from fedworth.run.headers import RoundHeader, RunHeader, SoloHeader
from fedworth.run.lock import is_held
from fedworth.run.manifest import Manifest
from fedworth.run.places import Place, places_in
from fedworth.run.servers import Other, ServerRule
from fedworth.run.solos import Solo, around, between
from fedworth.run.states import State
from fedworth.run.tensor_files import TensorFile

_MAPPED_BYTES = 2**27  # of a round, that `steps` keeps in memory


@dataclass(frozen=True)
class Round:
    number: int  # from 1
    weights: dict[Client, float]  # of those who took part
    authenticated: frozenset[Client] | None = None  # those who proved their identity; None if unknown
    fresh_server: bool = False  # the server began this round with no state and a count of 0
    # The server's count less its steps so far. Flower's FedAdam also counts rounds with no replies.
    skipped: int = 0
    computed: bool = False  # the aggregate was worked out afterwards, so it proves nothing
    has_models: bool = True  # False if only the aggregate is known, as under secure aggregation
    other_rule: bool = False  # the server did not follow the run's rule in this round


@dataclass(frozen=True)
class Simulation:
    """What a simulated run carries so that it can be valued on its own."""

    settings: dict[str, Any]
    inputs: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Step:
    """What one round did to one tensor."""

    round: Round
    key: str
    before: Tensor  # the global model's
    sent: list[Tensor]  # the clients', in the order of `round.weights`; none unless `round.has_models`
    after: Tensor

    def changes_anything(self) -> bool:
        return any(t is not self.before and not torch.equal(self.before, t) for t in [*self.sent, self.after])


def _names(round_: Round, key: str) -> list[str]:
    """What a round's file calls `key` in the aggregate, and in each client's model."""
    slots = range(len(round_.weights) if round_.has_models else 0)
    return [f"{owner}/{key}" for owner in (manifest.AGGREGATE, *slots)]


def read_header(folder: Path) -> RunHeader:
    """What a run was begun with. This checks no hash."""
    with refusing(f"The header of {folder / manifest.INITIAL} is damaged", ValueError):
        return RunHeader.model_validate(TensorFile(folder / manifest.INITIAL).header or {})


class Run:
    """A recorded run. Opening it checks every file against its hash."""

    def __init__(self, path: files.PathLike) -> None:
        with refusing("A run is named by the path of its folder", TypeError):
            self.path = Path(path)
        self._manifest = Manifest.of(self.path)
        hashes = self._manifest.sha256.items()
        self._files = {name: CheckedFile(self.path / name, sha256) for name, sha256 in hashes}
        self.size = self._verify()  # bytes
        header = read_header(self.path)
        self.server: ServerRule = header.server
        self.policy = header.policy  # the SHA-256 of the policy agreed before training, if any
        # The names of the model's inputs and of its outputs, in order, if they were recorded.
        self.columns, self.classes = header.columns, header.classes
        self.incomplete = self._why_incomplete()
        self.shapes = {key: tensor.shape for key, tensor in self.initial().items()}
        self.rounds = tuple(map(self._round, range(1, self._manifest.rounds + 1)))
        self._solo_headers: dict[str, SoloHeader] = {}
        self.is_part = False  # whether it stands for only some of what its folder holds
        self._index()

    def _index(self) -> None:
        self.fingerprint = self._manifest.fingerprint
        self.clients = in_order(client for round_ in self.rounds for client in round_.weights)
        self._weights = self.weights_by_client()
        self.solos = self._solos()  # by rounds. Someone who never joined may be here, and is no client

    @property
    def is_being_recorded(self) -> bool:
        """Whether a recorder has the folder open. The lock file that a crash leaves does not count."""
        return is_held(self.path / manifest.LOCK)

    @property
    def lineage(self) -> tuple[str, ...]:
        """A hash for each round, which every later state of this run shares."""
        return self._manifest.lineage()

    def first(self, rounds: int) -> Run:
        """The first rounds as a run of their own.

        Of the solo models that were added after the next round, it has only those that it uses.

        Args:
            rounds: How many.

        Returns:
            A run that reads the same folder.

        Example:
            >>> import fedworth
            >>> with fedworth.Recorder("three", {"w": [0.0]}) as recorder:
            ...     for w in (1.0, 2.0, 3.0):
            ...         recorder.add_round({"alice": {"w": [w]}}, {"alice": 1}, {"w": [w]})
            >>> fedworth.Run("three").first(2).latest()
            {'w': tensor([2.], dtype=torch.float64)}
        """
        if (rounds := whole_number("`rounds`", rounds, least=1)) > len(self.rounds):
            raise FedworthError(f"The run {self.path} holds {len(self.rounds)} rounds so far, not {rounds}.")
        names = list(self._manifest.sha256)
        then = names[: names.index(manifest.round_file(rounds + 1))] if rounds < len(self.rounds) else names
        whole = self._only({*then, *manifest.solo_files(names)})
        used = (manifest.solo_file(c, s.rounds) for c in whole.solos for s in whole.solo_checkpoints(c))
        return self._only({*then, *used})

    def as_of(self, fingerprint: str | None, rounds: int | None) -> Run:
        """The run as it was valued, before more rounds or solo models were added to it."""
        if fingerprint == self.fingerprint:
            return self
        names = list(self._manifest.sha256)
        if rounds and 0 < rounds <= len(self.rounds):
            # Whatever was added before that round was there when it was valued.
            for count in range(names.index(manifest.round_file(rounds)) + 1, len(names) + 1):
                is_new = count == len(names) or manifest.solo_files([names[count]])
                part = self._only(set(names[:count])).first(rounds) if is_new else self
                if part.fingerprint == fingerprint:
                    return part
        raise FedworthError(
            f"{self.path} is not the result's run: neither it nor an earlier state of it has the "
            f"fingerprint {fingerprint}."
        )

    def _only(self, names: Collection[str]) -> Run:
        part = copy.copy(self)
        part._manifest, part.is_part = self._manifest.only(names), True
        part.rounds = self.rounds[: part._manifest.rounds]
        part.incomplete = self.incomplete if part.rounds == self.rounds else None
        part._index()
        return part

    @property
    def why_not_replayable(self) -> str | None:
        """A clause that says why coalitions' models cannot be rebuilt from the updates. None if they can."""
        if isinstance(self.server, Other):
            return "its server follows no known rule"
        if departed := [round_.number for round_ in self.rounds if round_.other_rule]:
            return f"its server follows no known rule in round {departed[0]}"
        hidden = (round_.number for round_ in self.rounds if not round_.has_models)
        return next((f"round {number} lacks the clients' models" for number in hidden), None)

    def solo_checkpoints(self, client: Client) -> tuple[Solo, ...]:
        """The checkpoints that `solo_model` is made from: one or two, or none without a solo run."""
        return around(self.solos.get(client, ()), len(self._weights.get(client, ())))

    def solo_checkpoint(self, client: Client, rounds: int) -> State:
        """The whole model that is stored for a client after `rounds` alone."""
        stored = dict(TensorFile(self.path / manifest.solo_file(client, rounds)))
        if stored.keys() == self.shapes.keys():
            return {key: stored[key] for key in self.shapes}
        return self.initial() | stored

    def solo_model(self, client: Client) -> State:
        """What a client made alone in as many rounds as it took part in.

        Between two checkpoints the weights are interpolated. The initial model is the checkpoint
        at 0, and past the last checkpoint that one is used.

        Args:
            client: One of `solos`.

        Returns:
            A state dict with every key of the initial model.
        """
        if client not in self.solos:
            raise FedworthError(
                f"The run {self.path} has no solo run of {client!r}. Add one with Recorder.add_solo."
            )
        rounds = len(self._weights.get(client, ()))
        *earlier, last = 0, *(solo.rounds for solo in self.solo_checkpoints(client))

        def state(after: int) -> State:
            return self.solo_checkpoint(client, after) if after else self.initial()

        if last <= rounds:
            return state(last)
        return between(state(earlier[-1]), state(last), (rounds - earlier[-1]) / (last - earlier[-1]))

    def check_complete(self) -> None:
        """Refuse a run whose training went on after its recording failed."""
        if self.incomplete:
            raise FedworthError(
                f"The run {self.path} is incomplete: recording failed after round {len(self.rounds)} "
                f"({self.incomplete.rstrip('.')}). To value its intact rounds alone, pass "
                "allow_incomplete=True, or --allow-incomplete on the command line."
            )

    def weights_by_client(self) -> dict[Client, dict[int, float]]:
        """Each client's weight in the rounds that it took part in, by their numbers."""
        weights: dict[Client, dict[int, float]] = {client: {} for client in self.clients}
        for round_ in self.rounds:
            for client, weight in round_.weights.items():
                weights[client][round_.number] = weight
        return weights

    def initial(self) -> State:
        """The global model before the first round."""
        return dict(self._tensors(manifest.INITIAL))

    def latest(self) -> State:
        """The global model after the last round."""
        state: State = {}
        for round_ in reversed(self.rounds):
            stored = self._open(round_.number)
            names = {key: f"{manifest.AGGREGATE}/{key}" for key in self.shapes.keys() - state.keys()}
            state |= {key: stored[name] for key, name in names.items() if name in stored}
            if len(state) == len(self.shapes):
                break
        return self.initial() | state

    def simulation(self) -> Simulation | None:
        if manifest.SIMULATION not in self._manifest.sha256:
            return None
        stored = TensorFile(self.path / manifest.SIMULATION)
        return Simulation(stored.header, stored["inputs"], stored["labels"])

    def steps(self, keys: Sequence[str]) -> Iterator[Step]:
        """Each round's effect on each of `keys`. Whoever left a key out left it unchanged."""
        current = self.initial()
        for round_ in self.rounds if keys else ():
            stored, mapped = self._open(round_.number), 0
            for key in keys:
                if mapped > _MAPPED_BYTES:
                    stored, mapped = self._open(round_.number), 0
                before = current[key]
                after, *sent = (stored.get(name, before) for name in _names(round_, key))
                # A copy, or it would keep all that was read from this file in memory.
                current[key] = after if after is before else after.clone()
                mapped += after.nbytes * (1 + len(sent))
                yield Step(round_, key, before, sent, current[key])

    def places(self, keys: Sequence[str]) -> dict[str, list[Place]]:
        """Where each of `keys` is stored: at first, then for each round in the aggregate and each client."""
        sizes = {key: self.shapes[key].numel() for key in keys}
        current = places_in(self._files[manifest.INITIAL], sizes)
        places = {key: [current[key]] for key in keys}
        for round_ in self.rounds:
            names = {key: _names(round_, key) for key in keys}
            stored = places_in(
                self._files[manifest.round_file(round_.number)],
                {name: sizes[key] for key in keys for name in names[key]},
            )
            for key in keys:
                found = [stored.get(name, current[key]) for name in names[key]]
                places[key] += found
                current[key] = found[0]
        return places

    def changed_keys(self) -> list[str]:
        """The keys that a client or the server changed at least once."""
        # Most change in the first round, and need not be read again.
        first = islice(self.steps(list(self.shapes)), len(self.shapes))
        changed = {step.key for step in first if step.changes_anything()}
        for step in self.steps([key for key in self.shapes if key not in changed]):
            if step.key not in changed and step.changes_anything():
                changed.add(step.key)
            if len(changed) == len(self.shapes):
                break
        return [key for key in self.shapes if key in changed]

    def _open(self, number: int) -> TensorFile:
        return self._tensors(manifest.round_file(number))

    def _tensors(self, name: str) -> TensorFile:
        self._files[name].check()
        return TensorFile(self.path / name)

    def _round(self, number: int) -> Round:
        with refusing(f"The header of round {number} of {self.path} is damaged", ValueError):
            header = RoundHeader.model_validate(self._open(number).header)
        proven = None if header.authenticated is None else frozenset(header.authenticated)
        return Round(
            number,
            dict(header.weights),
            proven,
            header.fresh_server or number == 1,
            header.skipped,
            header.computed,
            header.has_models,
            header.other_rule,
        )

    def _solos(self) -> dict[Client, tuple[Solo, ...]]:
        found: dict[Client, list[Solo]] = {}
        for name in manifest.solo_files(self._manifest.sha256):
            with refusing(f"The header of {self.path / name} is damaged", ValueError):
                if name not in self._solo_headers:
                    self._solo_headers[name] = SoloHeader.model_validate(TensorFile(self.path / name).header)
                header = self._solo_headers[name]
                if name != manifest.solo_file(header.client, header.rounds):
                    raise ValueError("it belongs to a file of another name.")
            joined = next(iter(self._weights.get(header.client, ())), None)
            late = joined is not None and joined <= header.after_round
            found.setdefault(header.client, []).append(Solo(header.rounds, header.after_round, late))
        return {client: tuple(sorted(found[client])) for client in in_order(found)}

    def _why_incomplete(self) -> str | None:
        mark = self.path / manifest.INCOMPLETE
        if not mark.exists():
            return None
        with refusing(f"Cannot read {mark}", OSError):
            reason = mark.read_text("utf-8", errors="replace")
        return " ".join(reason.split()) or "the reason could not be written down"

    def _verify(self) -> int:
        size, stored = 0, self._files.values()
        with progress.task("Checking hashes", len(stored)) as advance, ThreadPoolExecutor(4) as pool:
            for file_size in pool.map(CheckedFile.check, stored):
                size += file_size
                advance(1)
        return size

"""fedworth's mods for a ClientApp. This file needs only Flower, and may be copied into an app."""

from collections.abc import Callable
from copy import deepcopy

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict

DECLARED = "fedworth-client"
# The start of a message's `group_id`, since clients and other mods are particular about its content.
SOLO, SCORE = "fedworth-solo-", "fedworth-score-"
_LEGACY_METRICS = "fitres.metrics"  # the only part of a reply that reaches an older strategy
_ALONE, _JOINED = "fedworth-solo/", "fedworth-joined"  # in `context.state`

Handler = Callable[[Message, Context], Message]
Mod = Callable[[Message, Context, Handler], Message]


def declare_name(message: Message, context: Context, call_next: Handler) -> Message:
    """A mod that signs each update with the node config's `name`, or else its `partition-id`.

    Nothing proves such a name, and the run says so. The mod also keeps what solo runs and scoring
    write to `context.state` away from the federation's training. List it first.
    """
    is_apart = message.metadata.group_id.startswith((SOLO, SCORE))
    reply = _call_apart(message, context, call_next) if is_apart else call_next(message, context)
    config = context.node_config
    name = config.get("name", f"partition-{config['partition-id']}" if "partition-id" in config else None)
    if name is not None and (is_apart or _is_training(message)) and reply.has_content():
        records = reply.content.config_records
        if _LEGACY_METRICS in records:
            records[_LEGACY_METRICS][DECLARED] = str(name)
        else:
            reply.content[DECLARED] = ConfigRecord({"name": str(name)})
    return reply


def allow_solo(secure_mod: Mod) -> Mod:
    """A member's consent to send its solo model unmasked. The new mod does what `declare_name` does, too.

    Once the node has been in a secure round it refuses, so that the server cannot pass a round of
    the federation off as a solo one.

    Args:
        secure_mod: Flower's `secaggplus_mod` or `secagg_mod`.

    Returns:
        The mod to list in its place, as in `ClientApp(client_fn, mods=[allow_solo(secaggplus_mod)])`.
    """

    def mod(message: Message, context: Context, call_next: Handler) -> Message:
        if message.metadata.group_id.startswith(SOLO):
            if _JOINED in context.state:
                raise PermissionError("This node has been in a secure round, and trains alone no more.")
            return declare_name(message, context, call_next)
        if _is_training(message):
            context.state[_JOINED] = ConfigRecord()
        return declare_name(message, context, lambda sent, own: secure_mod(sent, own, call_next))

    return mod


def _is_training(message: Message) -> bool:
    return bool(message.metadata.message_type.partition(".")[0] == MessageType.TRAIN)


def _call_apart(message: Message, context: Context, call_next: Handler) -> Message:
    """A solo run goes on from a state of its own. Scoring gets a copy, which is thrown away."""
    group, state = message.metadata.group_id, context.state
    alone = {key: state[key] for key in state if key.startswith(_ALONE)}
    records = deepcopy({key: state[key] for key in state if key not in alone})
    if group.startswith(SOLO) and group != f"{SOLO}1":
        records |= {key.removeprefix(_ALONE): record for key, record in alone.items()}
    context.state = RecordDict(records)
    try:
        reply = call_next(message, context)
    finally:
        written, context.state = context.state, state
    if group.startswith(SOLO):
        for key in alone:
            del state[key]
        state.update({_ALONE + key: record for key, record in written.items()})
    return reply

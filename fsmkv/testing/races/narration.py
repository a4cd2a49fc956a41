"""Steps and effects in the words of a script. Routine traffic, such as beats and timers, has none."""

from collections.abc import Mapping

from fsmkv.entities import effects, messages
from fsmkv.entities.records import Core
from fsmkv.handlers.context import Step
from fsmkv.machines.link import LinkState, LinkTrigger

Names = Mapping[tuple[str, int], str]


def names_in(core: Core) -> Names:
    """The key of each record that has one, by its machine and number."""
    return {
        (record.table.name, record.id): record.key
        for records in (core.offers, core.pulls, core.copies)
        for record in records.values()
    }


def of_step(step: Step, key: str | None) -> str | None:
    if step.trigger is LinkTrigger.MESSAGE and step.source is not LinkState.CLOSED:
        return None
    subject = " ".join(filter(None, (step.machine, key)))
    if step.source is step.destination:
        return f"{subject} stays {step.source.name} on {step.trigger.name}"
    return f"{subject} {step.source.name} -> {step.destination.name} on {step.trigger.name}"


def of_effect(effect: effects.Effect, peers: Mapping[int, str]) -> str | None:
    match effect:
        case effects.Dial():
            return f"dials {effect.address}"
        case effects.SendMessage() if not isinstance(effect.message, messages.BEATS):
            return f"tells {peers[effect.link]}: {_of_message(effect.message)}"
        case effects.Disconnect():
            return f"disconnects from {peers[effect.link]}"
        case effects.Read() | effects.Send() | effects.CopyLocally():
            verb = {effects.Read: "reads", effects.Send: "sends"}.get(type(effect), "copies")
            tokens = ", ".join(f"{walk.start} to {walk.end}" for walk in effect.sources)
            return f"{verb} tokens {tokens} as job {effect.job}"
        case effects.Stop():
            return f"stops job {effect.job}"
        case effects.Report():
            return f"reports {effect.outcome.status}: {effect.outcome.reason}"
        case effects.Announce():
            return f"announces {effect.outcome.status}: {effect.outcome.reason}"
        case effects.Drained():
            return "has drained"
        case effects.Stopped():
            return "has stopped"
    return None


def _of_message(message: messages.Message) -> str:
    words = [type(message).__name__]
    if hasattr(message, "key"):
        words.append(message.key)
    if hasattr(message, "pull"):
        words.append(f"#{message.pull}")
    if hasattr(message, "status"):
        words.append(message.status)
    if isinstance(message, messages.Grant) and not message.final:
        words.append("(more to come)")
    return " ".join(words)

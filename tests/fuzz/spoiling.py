"""Small changes to well-formed data. They get past the first check, as random bytes seldom do."""

import msgspec

_DEEPLY_NESTED = msgspec.Raw(b"\x91" * 4000 + b"\0")
STRANGERS = (None, True, 0, 0.5, float("nan"), float("inf"), "", "OK", "\n\x1b", "é" * 9000, b"", (), {})


def spoil(choices, value):
    """A copy with one part changed, however deep it lies."""
    if choices.one_in(16):
        return choices.pick(STRANGERS)
    match value:
        case bool():
            return not value
        case int():
            return choices.near(value)
        case bytes() if len(value) >= 4 and choices.one_in(2):  # as a list of block ids
            at = 4 * choices.below(len(value) // 4)
            return value[:at] + choices.below(16).to_bytes(4, "little") + value[at + 4 :]
        case bytes():
            return spoil_bytes(choices, value)
        case list() | tuple() if value:
            return type(value)(_spoil_items(choices, list(value)))
        case list() | tuple():
            return type(value)(choices.take(choices.below(4)))
        case dict() if value:
            name = choices.pick(list(value))
            return value | {name: spoil(choices, value[name])}
        case None:
            return choices.near(0)
        case _:
            return choices.pick(STRANGERS)


def spoil_bytes(choices, data):
    at = choices.below(len(data) + 1)
    removed, added = choices.pick(((1, 1), (4, 0), (0, 4), (4, 4), (1, 0), (0, 1), (len(data), 0)))
    return data[:at] + choices.take(added) + data[at + removed :]


def _spoil_items(choices, items):
    at = choices.below(len(items))
    match choices.below(12):
        case 9:
            items.append(choices.pick((_DEEPLY_NESTED, *STRANGERS)))
        case 10:
            del items[at]
        case 11:
            items.append(items[at])
        case _:
            items[at] = spoil(choices, items[at])
    return items

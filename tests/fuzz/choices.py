"""Reads a fuzzer's bytes as a series of decisions, so that one target serves atheris and Hypothesis."""

EDGES = (0, -1, *(2**bits + nudge for bits in (8, 16, 24, 31, 32, 48, 62, 63, 64) for nudge in (-1, 0)))


class Choices:
    """Once the bytes run out every choice is the first, so list the harmless option first."""

    def __init__(self, data):
        self._data = data
        self._used = 0

    def __bool__(self):
        return self._used < len(self._data)

    def take(self, count):
        self._used += count
        return self._data[self._used - count : self._used]

    def blob(self):
        return self.take(self.below(256))

    def below(self, limit):
        return int.from_bytes(self.take(1 if limit <= 256 else 4), "little") % limit

    def between(self, least, most):
        return least + self.below(most - least + 1)

    def one_in(self, count):
        return self.below(count) == count - 1

    def pick(self, options):
        return options[self.below(len(options))]

    def sample(self, options, count):
        left = list(options)
        return [left.pop(self.below(len(left))) for _ in range(count)]

    def near(self, number):
        """A neighbour of the number, a small one, or one at which arithmetic tends to go wrong."""
        match self.below(4):
            case 0:
                return number + self.pick((1, -1, 2, -2, 4, -4))
            case 1:
                return self.below(32)
            case 2:
                return self.pick(EDGES)
            case _:
                return int.from_bytes(self.take(8), "little", signed=True)

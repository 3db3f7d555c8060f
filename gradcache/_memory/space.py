"""Which bytes of a file are in use."""

from bisect import bisect


class Space:
    """Hands out the lowest range that fits, so that the tail is the first part to come free."""

    def __init__(self) -> None:
        self.end = self.used = 0
        # The free ranges as sorted (start, stop). No range touches another, or the file's end.
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        self.used += size
        for index, (start, stop) in enumerate(self._gaps):
            if start + size <= stop:
                self._gaps[index : index + 1] = [(start + size, stop)] * (start + size < stop)
                return start
        self.end += size
        return self.end - size

    def give_back(self, start: int, size: int) -> None:
        self.used -= size
        gaps, stop = self._gaps, start + size
        index = bisect(gaps, (start, stop))
        if index < len(gaps) and gaps[index][0] == stop:
            stop = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        if stop == self.end:
            self.end = start
        else:
            gaps.insert(index, (start, stop))

"""A model of XLA's allocator of pinned memory, which is "best fit with coalescing"."""


class Allocator:
    """Its pool grows by regions of twice the size, up to the limit, unless it starts whole."""

    def __init__(self, limit, is_preallocated):
        self.limit, self.pool, self.gaps = limit, 0, {}
        self.next_region = limit if is_preallocated else 2**21

    def allocate(self, size):
        """Returns the block's address and size."""
        size = -(-size // 256) * 256
        if all(length < size for length in self.gaps.values()):
            self._grow(size)
        length, start = min((x, at) for at, x in self.gaps.items() if x >= size)
        del self.gaps[start]
        if length < 2 * size and length - size < 2**27:  # It is not worth splitting.
            return start, length
        self.gaps[start + size] = length - size
        return start, size

    def free(self, block):
        start, length = block
        length += self.gaps.pop(start + length, 0)
        start = next((at for at, x in self.gaps.items() if at + x == start), start)
        self.gaps[start] = self.gaps.get(start, 0) + length

    def _grow(self, size):
        if size > self.limit - self.pool:
            raise MemoryError
        was_enough = size <= self.next_region
        while size > self.next_region:
            self.next_region *= 2
        length = min(self.next_region, self.limit - self.pool)
        self.gaps[2 * self.pool] = length  # No two regions touch.
        self.pool += length
        self.next_region *= 2 if was_enough else 1

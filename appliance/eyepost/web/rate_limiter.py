"""Token-bucket rate limiting by client address."""

import threading
import time
from collections import OrderedDict

_MAX_BUCKET_COUNT = 10_000


class RateLimiter:
    """Each address has a bucket of `capacity` tokens, refilled at `tokens_per_second`."""

    def __init__(self, capacity: float, tokens_per_second: float) -> None:
        self._capacity, self._tokens_per_second = capacity, tokens_per_second
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()  # token count and update time; LRU
        self._lock = threading.Lock()

    def acquire_token(self, address: str) -> bool:
        """Remove one token from the bucket of `address`. Returns False if it holds none."""
        with self._lock:
            now = time.monotonic()
            token_count, updated_at = self._buckets.pop(address, (self._capacity, now))
            token_count = min(self._capacity, token_count + (now - updated_at) * self._tokens_per_second)
            self._buckets[address] = (token_count - (token_count >= 1), now)
            if len(self._buckets) > _MAX_BUCKET_COUNT:
                self._buckets.popitem(last=False)
            return token_count >= 1

    def refund_token(self, address: str) -> None:
        with self._lock:
            if address in self._buckets:
                token_count, updated_at = self._buckets[address]
                self._buckets[address] = (token_count + 1, updated_at)

"""A prompt store for the fake runner, which fails now and then."""

from copy import copy


class FakeStore:
    def __init__(self, runner, rng):
        self._runner, self._random = runner, rng
        self._pools = {"full": runner.memory, "window": runner.window_memory}
        self._pools["recurrent"] = runner.states
        self.files = {}
        self.loads = 0

    def root(self, request):
        return repr((self._runner.weights, request.cache_salt)).encode()

    def has(self, stored):
        return stored in self.files

    def save(self, stored, items):
        if self._random.random() < 0.1:
            return False
        self.files[stored] = [copy(self._pools[stored.kind][item]) for item in items]
        return True

    def load(self, stored, items):
        if self._random.random() < 0.1:
            self.files.pop(stored, None)
        if stored not in self.files:
            return None
        for item, content in zip(items, self.files[stored], strict=True):
            if item >= 0:
                self._pools[stored.kind][item] = copy(content)
        self.loads += 1
        return 20 * 2**20  # so that reading takes several steps

    def expect(self, stored):
        pass

    def touch(self, used):
        pass

    def clear(self):
        self.files.clear()

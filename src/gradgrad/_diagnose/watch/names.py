"""The names of a program's weights, as its own variables spell them."""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._effects.reachable import reachable
from gradgrad._ir.location import is_own_file, running_frames

_MOST_NAMES = 6


class WeightNames:
    def __init__(self) -> None:
        self.modules: list[tuple[str, nn.Module]] = []
        # The weights that belong to a module, and the others.
        self.in_modules, self._loose = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # For each module's name, how many of its parameters require grad.
        self._counts: dict[str, int] = {}

    def learn(self, weights: Iterable[Tensor], running: Iterable[nn.Module]) -> None:
        """Look for `weights` among the variables of the running code, and else in `running`."""
        if not (
            unnamed := [x for x in weights if x not in self.in_modules and x not in self._loose]
        ):
            return
        frames = [frame for frame in running_frames() if is_own_file(frame.f_code.co_filename)]
        tables = [frame.f_locals for frame in frames] + [frame.f_globals for frame in frames[:1]]
        roots = [item for table in tables for item in table.items() if item[0].isidentifier()]
        found = [(name, thing) for _, name, thing in reachable(roots)]
        found += [(type(module).__name__, module) for module in running]
        modules: dict[int, tuple[str, nn.Module]] = {}
        for name, thing in found:
            if isinstance(thing, nn.Module):
                modules.setdefault(id(thing), (name, thing))
        # A weight is named after the largest module that holds it.
        self.modules = sorted(modules.values(), key=lambda named: -len([*named[1].modules()]))
        for name, module in self.modules:
            fresh = [
                item for item in module.named_parameters(name) if item[1] not in self.in_modules
            ]
            self.in_modules.update((weight, path) for path, weight in fresh)
            self._counts |= Counter(
                prefix for path, w in fresh if w.requires_grad for prefix in _prefixes(path)
            )
        for x in unnamed:
            names = (name for name, thing in found if thing is x)
            self._loose[x] = next(names, f"a tensor of shape {tuple(x.shape)}")

    def of(self, weight: Tensor) -> str:
        return self.in_modules.get(weight) or self._loose.get(weight, "a weight")

    def summary(self, names: Iterable[str]) -> str:
        """A list of the `names`, in which a module stands for its weights if all are there."""
        names = list(dict.fromkeys(names))
        counts = Counter(prefix for name in names for prefix in _prefixes(name))

        def shortest(name: str) -> str:
            return next((p for p in _prefixes(name) if counts[p] == self._counts.get(p)), name)

        parts = [p if " " in p else f"`{p}`" for p in sorted(set(map(shortest, names)))]
        if len(parts) > _MOST_NAMES:
            parts[_MOST_NAMES - 1 :] = [f"{len(parts) - _MOST_NAMES + 1} more"]
        return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _prefixes(name: str) -> list[str]:
    return [name[:place] for place, letter in enumerate(name) if letter == "."]

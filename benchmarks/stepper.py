"""The real `train`, made to wait after each step, so that it takes turns with the peers. It answers as they do."""

import json
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import reeltrain
from benchmarks.profiles import start_profile
from reeltrain.families.wan import family
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.reading import Weights
from reeltrain.parallel.devices import find_device
from reeltrain.training import trials
from reeltrain.training.monitor import Monitor
from tests.support.memory import tensor_memory


def main() -> None:
    keys = json.loads(sys.argv[1])
    family.read_transformer = partial(_with_repeated_block, family.read_transformer)
    if sys.stdin.readline().strip() == "memory":
        with tensor_memory(find_device("auto")) as memory:
            reeltrain.train(reeltrain.Recipe.load(None, [*keys, "train.steps=2"]))
        print(memory.peak, flush=True)
        sys.stdin.readline()
    else:  # the peers get no step to warm up with either
        trials._rehearse = lambda *_: None

    finish: Callable[[], dict[str, Any]] = dict

    def take_turns(monitor: Monitor, row: Mapping[str, Any]) -> None:
        nonlocal finish
        # The loop's clock stands still while it logs.
        print(json.dumps({**row, **finish()}), flush=True)
        if not (request := sys.stdin.readline()):
            sys.exit()
        finish = start_profile(find_device("auto")) if request.strip() == "profile" else dict

    Monitor.log_step = take_turns
    reeltrain.train(reeltrain.Recipe.load(None, keys))


def _with_repeated_block(read: Callable[[Location], Weights], location: Location) -> Weights:
    """Gives the blocks that the file lacks the first one's weights, so that a 14B takes seconds to write."""
    weights, blocks = read(location), json.loads((location.path / "config.json").read_text())["num_layers"]
    sources = {name.replace("blocks.0.", f"blocks.{number}."): name for number in range(blocks) for name in weights}
    readers = {name: partial(weights.__getitem__, source) for name, source in sources.items()}
    return Weights(readers, {name: weights.shapes[source] for name, source in sources.items()}).overlaid(weights)


if __name__ == "__main__":
    main()

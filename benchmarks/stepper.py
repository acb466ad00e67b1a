"""The real `train`, made to wait after each step, so that it takes turns with the peers. It answers as they do."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import reeltrain
from reeltrain.parallel.devices import find_device
from reeltrain.training import trials
from reeltrain.training.monitor import Monitor
from tests.support.memory import tensor_memory


def main() -> None:
    keys = json.loads(sys.argv[1])
    if sys.stdin.readline().strip() == "memory":
        with tensor_memory(find_device("auto")) as memory:
            reeltrain.train(reeltrain.Recipe.load(None, [*keys, "train.steps=2"]))
        print(memory.peak, flush=True)
        sys.stdin.readline()
    else:  # the peers get no step to warm up with either
        trials._rehearse = lambda *_: None

    def take_turns(monitor: Monitor, row: Mapping[str, Any]) -> None:
        # The loop's clock stands still while it logs.
        print(json.dumps(row), flush=True)
        if not sys.stdin.readline():
            sys.exit()

    Monitor.log_step = take_turns
    reeltrain.train(reeltrain.Recipe.load(None, [*keys, "train.steps=100"]))


if __name__ == "__main__":
    main()

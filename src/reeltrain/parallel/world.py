"""The processes of a job, and the little that they tell each other outside the model."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from reeltrain.core.errors import ReeltrainError, first_line

_CPU = torch.device("cpu")


_Result = TypeVar("_Result")


class FailedTogether(ReeltrainError):
    """One rank's failure, raised on every rank at the same point."""


@dataclass(frozen=True)
class World:
    """This process's place in the job. The defaults describe a single process."""

    device: torch.device = _CPU
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    ranks_on_host: int = 1
    sequence: int = 1
    sequence_group: ProcessGroup | None = None
    control: ProcessGroup | None = None
    """A CPU group with a very long timeout, for waiting out scans, cache filling and exports."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        """The data-parallel rank. Ranks that split one clip share it, and get the same samples."""
        return self.rank // self.sequence

    @property
    def data_ranks(self) -> int:
        return self.size // self.sequence

    def owns(self, key: str) -> bool:
        """Whether this rank does the work for `key`. Every key has one owner, even if ranks see different work left."""
        return self.size == 1 or xxhash.xxh3_64_intdigest(key.encode(errors="replace")) % self.size == self.rank

    def wait(self) -> None:
        self.gather(None)

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, passed as JSON."""
        if self.size == 1:
            return [value]
        message = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        longest = torch.tensor(len(message))
        distributed.all_reduce(longest, distributed.ReduceOp.MAX, self.control)
        padded = torch.nn.functional.pad(message, (0, int(longest) - len(message)), value=ord(" "))
        messages = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.all_gather(messages, padded, self.control)
        return [json.loads(message.numpy().tobytes()) for message in messages]

    def any(self, flags: Sequence[bool]) -> np.ndarray:
        """Returns, for each flag, whether some rank has set it."""
        values = torch.tensor(flags, dtype=torch.uint8)
        if self.size > 1:
            distributed.all_reduce(values, distributed.ReduceOp.MAX, self.control)
        return values.bool().numpy()

    def bytes_from(self, rank: int, data: bytes) -> bytes:
        """Returns that rank's `data`, which is not empty."""
        size = torch.tensor(len(data))
        distributed.broadcast(size, rank, self.control)
        message = torch.frombuffer(bytearray(data if rank == self.rank else int(size)), dtype=torch.uint8)
        distributed.broadcast(message, rank, self.control)
        return message.numpy().tobytes()

    def together(self, work: Callable[[], _Result]) -> _Result:
        """Returns this rank's result of `work`. If it fails on any rank, all raise `FailedTogether`."""
        try:
            result = work()
        except Exception as error:
            if self.size == 1:
                raise
            self.gather(message := getattr(error, "strerror", None) or first_line(error))
            raise FailedTogether(f"{message}.") from error
        if message := next(filter(None, self.gather(None)), None):
            raise FailedTogether(f"{message}.")
        return result

    def from_main(self, value: Any) -> Any:
        return self.gather(value if self.is_main else None)[0]


ALONE = World()

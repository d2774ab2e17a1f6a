"""Agreement among the processes of a distributed run. With one process, it all reduces to a call."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from tokenization.errors import InputError, first_line

T = TypeVar("T")

# The others wait while the first prepares the data, which can take far longer than torch's usual limit.
PATIENCE = timedelta(days=2)


class Processes:
    """The processes of a run. Create it after `TrainingArguments`, which joins the process group."""

    def __init__(self) -> None:
        joined = distributed.is_available() and distributed.is_initialized()
        self.rank, self.count = (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)
        # A group of its own on the CPU, so that agreeing on a flag never makes a GPU wait.
        try:
            self._group = distributed.new_group(backend="gloo", timeout=PATIENCE) if self.count > 1 else None
        except RuntimeError as error:
            raise InputError(
                f"The processes cannot reach each other ({first_line(error)}). Set GLOO_SOCKET_IFNAME to the network "
                "interface that the machines share."
            ) from None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process only. All get its result, or its complaint about the input."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome = [work()]
            except InputError as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome, src=0, group=self._group, device=torch.device("cpu"))
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def sum(self, values: Sequence[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.count > 1:
            distributed.all_reduce(totals, group=self._group)
        return totals.tolist()

    def close(self) -> None:
        if self.count > 1:
            distributed.destroy_process_group(self._group)

"""Spreading a run over the processes that `accelerate launch` or `torchrun` started."""

import os
from datetime import timedelta
from typing import Any


class Processes:
    def __init__(self, device: str | None) -> None:
        self.rank, self.count, self.device = 0, 1, device
        if any(int(os.environ.get(name, 1)) > 1 for name in ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")):
            import torch
            from accelerate import PartialState

            # A process that finishes early may wait long for the others.
            state = PartialState(cpu=device == "cpu" or not torch.accelerator.is_available(), timeout=timedelta(days=7))
            self.rank, self.count = state.process_index, state.num_processes
            self.device = "cpu" if state.device.type == "cpu" else str(state.device)

    def merge(self, own: dict[str, Any]) -> dict[str, Any]:
        """All the processes' dicts in one. Machines need not share a disk."""
        if self.count == 1:
            return own
        from accelerate.utils import gather_object

        return {key: value for part in gather_object([own]) for key, value in part.items()}

"""Spreading a run over the processes that `accelerate launch`, `torchrun`, `mpirun` or `srun` started."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

# How each launcher names a process's rank, the count, its rank on its machine, and the count there.
TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)


def torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would have set in place of mpirun or srun. Without it, each process would do all the work."""
    names = next((names for names in LAUNCHERS if int(environment.get(names[1], 1)) > 1), None)
    if not names or "WORLD_SIZE" in environment:
        return {}
    rank, count = environment[names[0]], environment[names[1]]
    local_count = re.split(r"\D", environment.get(names[3], count))[0]  # Slurm writes 4(x2).
    if local_count != count and "MASTER_ADDR" not in environment:
        raise ValueError("The processes are on several machines. Set MASTER_ADDR to the first one's name for them all.")
    found = dict(zip(TORCHRUN, (rank, count, environment.get(names[2], rank), local_count), strict=True))
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    return found | {name: environment.get(name, value) for name, value in meeting.items()}


class Processes:
    def __init__(self, device: str | None) -> None:
        self.rank, self.count, self.device = 0, 1, device
        os.environ.update(torchrun_variables(os.environ))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if not find_spec("accelerate"):
                raise ImportError("Several processes need accelerate. Run: pip install accelerate")
            import torch
            from accelerate import PartialState

            # A process that finishes early may wait long for the others.
            state = PartialState(cpu=device == "cpu" or not torch.accelerator.is_available(), timeout=timedelta(days=7))
            self.rank, self.count = state.process_index, state.num_processes
            self.device = "cpu" if state.device.type == "cpu" else str(state.device)

    def share(self, batches: Sequence[Any]) -> list[Any]:
        return list(batches[self.rank :: self.count])

    def merge(self, own: dict[str, Any]) -> dict[str, Any]:
        """All the processes' dicts in one. Machines need not share a disk."""
        if self.count == 1:
            return own
        from accelerate.utils import gather_object

        return {key: value for part in gather_object([own]) for key, value in part.items()}

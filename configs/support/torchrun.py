"""The environment that torchrun gives the processes that it starts."""

import os
from dataclasses import dataclass

from jepaflow.configs.support.errors import InputError

# Set by rank 0 of a run, for its workers. Any other command under torchrun has no ranks waiting for its requests.
JOINED = "_JEPAFLOW_LEADS_TORCHRUN"


@dataclass(frozen=True)
class Torchrun:
    """`local` and `local_ranks` count on this machine."""

    rank: int
    ranks: int
    local: int
    local_ranks: int
    restarts: int
    host: str
    port: int

    @classmethod
    def found(cls) -> "Torchrun | None":
        """None unless torchrun started this process and others."""
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
            return None
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            raise InputError("torchrun: it shares no store with its processes. Use --rdzv-backend c10d or static.")
        return cls(
            rank=int(os.environ["RANK"]),
            ranks=int(os.environ["WORLD_SIZE"]),
            local=int(os.environ["LOCAL_RANK"]),
            local_ranks=int(os.environ["LOCAL_WORLD_SIZE"]),
            restarts=int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
            host=os.environ["MASTER_ADDR"],
            port=int(os.environ["MASTER_PORT"]),
        )

    @classmethod
    def joined(cls) -> "Torchrun | None":
        return cls.found() if JOINED in os.environ else None

"""The job that this process belongs to, as its launcher tells it."""

import hashlib
import os
import socket
import sys
from typing import Any

import torch.distributed

from batchwire.errors import SettingsError

MAX_NAME = 200
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "AWS_BATCH_JOB_ID", "TRAINING_JOB_NAME", "TORCHELASTIC_RUN_ID")
_STEP_IDS = ("SLURM_STEP_ID", "PMIX_NAMESPACE")  # The processes that one srun or mpirun has started.
_RANKS = ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LOOPBACK = ("localhost", "127.", "::1", "0.0.0.0")


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME:
        raise SettingsError(f"name is the job's, as text of 1 to {MAX_NAME} characters, not {name!r:.80}.")
    return name


def describe_launch(name: str | None, rank: int, world_size: int) -> dict[str, Any]:
    """The job's name, what its processes have in common, and this one's number among them."""
    job_id = next((value for key in _JOB_IDS if (value := os.environ.get(key, "")) not in ("", "none")), "")
    shown = job_id.partition("-")[0] if len(job_id) == 36 and job_id.count("-") == 4 else job_id  # A UUID's start.
    member, host = _member(rank, world_size), socket.gethostname()
    common = "" if member is None else repr((job_id, _meeting_place(host, bool(job_id or name))))
    return {
        "name": (name or f"{_script()} {shown}".strip()).encode(errors="replace").decode()[:MAX_NAME],
        "launch": common and hashlib.sha256(common.encode()).hexdigest()[:32],
        "member": member or 0,
        "host": host[:MAX_NAME],
    }


def _script() -> str:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    first = next(iter(getattr(sys, "argv", ())), "")
    if spec is not None and os.path.basename(first) == "__main__.py":
        return str(spec.name).removesuffix(".__main__")
    return "python" if first in ("", "-", "-c") else os.path.basename(first)


def _member(rank: int, world_size: int) -> int | None:
    """`None` for a process on its own. Several may have one data-parallel rank, so the launcher's number is first."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    if (given := _number("RANK")) is not None:
        return given
    if world_size > 1:
        return rank
    return next((given for key in _RANKS if (given := _number(key)) is not None), None)


def _number(key: str) -> int | None:
    text = os.environ.get(key, "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _meeting_place(host: str, is_named: bool) -> object:
    if address := os.environ.get("MASTER_ADDR"):
        return host if address.startswith(_LOOPBACK) else address, os.environ.get("MASTER_PORT")
    return [os.environ.get(key) for key in _STEP_IDS] if is_named else (host, os.getppid())

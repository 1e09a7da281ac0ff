"""The processes of one job: those that `mpiexec` started, or just this one."""

import contextlib
import os
import sys
import time
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NoReturn, TypeVar

from numpy.typing import NDArray

from budwood import _core
from budwood.errors import BudwoodError, MissingExtraError, StateError, import_extra
from budwood.terminal import printable

T = TypeVar("T")

# MPICH, Intel MPI and Slurm's PMI; Open MPI; MVAPICH.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PMI_ID")  # some launchers set no size
_MAX_MESSAGE_ITEMS = 1 << 26  # counts are C ints, and libraries may buffer a whole message


class Ranks:
    """This process's place in the job, and the collectives, which every rank must call in the same order.

    With no communicator it is a job of one, and the collectives do nothing.
    """

    def __init__(self, mpi: Any = None) -> None:
        self._mpi = mpi
        self._world = mpi.COMM_WORLD if mpi else None
        self.rank: int = self._world.rank if self._world else 0
        self.size: int = self._world.size if self._world else 1
        self._cpu_sharers = self._count_cpu_sharers() if self._world else 1

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that writes files and reports progress."""
        return self.rank == 0

    def threads(self, requested: int | None = None) -> int | None:
        """This rank's thread limit: what was requested, or else its share of the machine's CPUs."""
        if requested is not None or self._cpu_sharers == 1:
            return requested
        return max(1, _core.usable_cpus() // self._cpu_sharers)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return list(self._world.allgather(value)) if self._world else [value]

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        shared: T = self._world.bcast(value) if self._world else value
        return shared

    def barrier(self) -> None:
        """Wait until every rank is here."""
        if self._world:
            self._world.Barrier()

    def sum_array(self, array: NDArray[Any]) -> None:
        """Overwrite a contiguous array with its sum over the ranks."""
        if self._world:
            for part in _messages(array):
                self._world.Allreduce(self._mpi.IN_PLACE, part)

    def broadcast_array(self, array: NDArray[Any]) -> None:
        """Overwrite a contiguous array with the first rank's."""
        if self._world:
            for part in _messages(array):
                self._world.Bcast(part)

    def _count_cpu_sharers(self) -> int:
        # Some launchers pin each rank to CPUs of its own; then there is nothing to divide.
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        machine = self._mpi.COMM_WORLD.Split_type(self._mpi.COMM_TYPE_SHARED)
        sharers = sum(1 for theirs in machine.allgather(mine) if mine & theirs)
        machine.Free()
        return sharers


@contextlib.contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Find the job's ranks. In a job of several, an exception that leaves the block ends them all.

    The others would wait for this rank for ever, so the error is printed here and the job is aborted.
    """
    size, rank = _launcher_value(_SIZE_VARIABLES), _launcher_value(_RANK_VARIABLES)
    # Slurm gives a lone task a rank too. If there are others, they fail for want of mpi4py, and say so.
    if size == 1 or (size is None and (rank is None or (rank == 0 and not find_spec("mpi4py")))):
        yield Ranks()
        return
    mpi = _import_mpi()
    if size not in (None, mpi.COMM_WORLD.size) or (rank or 0) >= mpi.COMM_WORLD.size:
        raise StateError(
            f"{size or 'several'} ranks were started, but MPI sees {mpi.COMM_WORLD.size}; "
            "use the mpiexec that belongs to the MPI library which mpi4py loads"
        )
    if mpi.COMM_WORLD.size == 1:
        yield Ranks()
        return
    try:
        yield Ranks(mpi)
    except BaseException as error:
        _abort(mpi.COMM_WORLD, error)


def _launcher_value(variables: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def _import_mpi() -> Any:
    try:
        return import_extra("mpi4py.MPI", "mpi")
    except RuntimeError as error:
        raise MissingExtraError(
            "mpi4py found no MPI library; install your cluster's, or run: pip install mpich"
        ) from error


def _abort(world: Any, error: BaseException) -> NoReturn:
    try:
        if world.rank != 0:
            time.sleep(1)  # if every rank met this error, let the first be the one to report it
        if isinstance(error, BudwoodError | OSError):
            print(f"error: rank {world.rank}: {printable(str(error), multiline=True)}", file=sys.stderr)
        elif isinstance(error, Exception):
            traceback.print_exception(error)
        sys.stderr.flush()
        time.sleep(0.1)  # the launcher drops output that it has not yet forwarded
    finally:
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        world.Abort(status)
        os._exit(status)  # MPICH's Abort may return before the launcher acts, and finalising would wait


def _messages(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    assert array.flags.c_contiguous  # or the reshape would copy, and the result be lost
    flat = array.reshape(-1)
    for start in range(0, flat.size, _MAX_MESSAGE_ITEMS):
        yield flat[start : start + _MAX_MESSAGE_ITEMS]

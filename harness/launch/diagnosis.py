"""From what the ranks of a failed job left behind, to the rank that caused it."""

from collections.abc import Sequence

from fractalbench.reference.runtime.failures import Failure

_NAMED = 5
_STALL_REMEDY = "Check that node, or raise launcher.stall_timeout if the work is really this slow."


def _name(ranks: Sequence[tuple[int, str]]) -> str:
    names = [f"rank {rank} on {host}" if host else f"rank {rank}" for rank, host in ranks[:_NAMED]]
    return ", ".join(names) + (f" and {len(ranks) - _NAMED} more" if len(ranks) > _NAMED else "")


def _who(failures: Sequence[Failure]) -> str:
    return _name([(failure.rank, failure.host) for failure in failures])


def diagnose(failures: Sequence[Failure], ranks: int, hosts: Sequence[str]) -> str | None:
    """None if the reports single nobody out. `hosts` is empty if the ranks never met."""

    def having(*states: str) -> list[Failure]:
        return [failure for failure in failures if failure.state in states]

    explained = {failure.rank for failure in having("raised", "lost", "stuck", "waiting")}
    died = [failure for failure in having("exited") if failure.rank not in explained]
    # A death comes first: an accelerator reports the loss of a peer as an error of its own.
    for causes, joint in ((died, " "), (having("raised"), " failed: ")):
        if causes:
            same = [failure for failure in causes if failure.message == causes[0].message]
            return f"{_who(same)}{joint}{causes[0].message}"
    if stuck := having("stuck"):
        return f"{_who(stuck)} {stuck[0].message}. {_STALL_REMEDY}"

    waiting = having("waiting")
    silent = [(rank, hosts[rank] if hosts else "") for rank in range(ranks) if rank not in explained]
    if explained and silent:
        return f"{_name(silent)} stopped answering." + (f" {_STALL_REMEDY}" if waiting else "")
    if waiting:
        least = min(failure.steps for failure in waiting)
        behind = [failure for failure in waiting if failure.steps == least]
        if len(behind) < len(waiting):
            return f"{_who(behind)} fell behind and {behind[0].message}. {_STALL_REMEDY}"
        return f"all ranks wait for each other and {behind[0].message}. Check the network between the nodes."
    if lost := having("lost"):
        return f"{_who(lost[:1])} lost contact with the others: {lost[0].message}"
    return None

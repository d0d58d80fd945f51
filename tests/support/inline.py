"""The `harness` command inside the test's own process, which spares a one-rank job the import of torch."""

import io
import os
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest import mock

from fractalbench.harness import cli
from fractalbench.harness.jobs import __main__ as jobs
from fractalbench.harness.launch import supervisor
from fractalbench.reference import __main__ as reference
from fractalbench.reference.runtime.progress import Progress
from support import product, workload

_supervise = supervisor.supervise


def _perform(task, *arguments):
    if task.job.ranks > 1 or task.program or task.power or task.action == "probe":
        return _supervise(task, *arguments)
    if task.action == "train":
        return workload.train(task.job)
    perform = reference.perform if task.action in ("generate", "evaluate") else jobs.perform
    with mock.patch.dict(os.environ, task.env):
        return perform(
            task.action, task.job, workload.ALONE, workload.idle_watchdog(task.job), Progress(None)
        )


def harness(*words, cwd, status=0):
    output, inside = io.StringIO(), mock.patch.object(supervisor, "supervise", _perform)
    with (
        chdir(cwd),
        mock.patch.dict(os.environ, product.environment()),
        redirect_stdout(output),
        redirect_stderr(output),
        inside,
    ):
        try:
            ended = cli.main([str(word) for word in words])
        except SystemExit as usage:
            ended = usage.code
    assert ended == status, f"exit status {ended}\n{output.getvalue()}"
    return output.getvalue()

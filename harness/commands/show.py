"""`harness show`: pictures of the categories, of a volume, and of what a run predicts for it."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fractalbench.harness.commands import flags
from fractalbench.harness.commands.setting_flags import add_settings, read_request
from fractalbench.harness.config import layers
from fractalbench.harness.planning.runnable import checked_settings
from fractalbench.harness.runs.run_folder import RunPlan, stored_runs
from fractalbench.harness.terminal import console
from fractalbench.reference.runtime import caches
from fractalbench.reference.runtime.errors import InputError
from fractalbench.reference.settings import Settings


def _settings(arguments: Namespace) -> Settings:
    request = read_request(arguments)
    for note in request.notes:
        console.warn(note)
    if len(request.choices) > 1:
        raise InputError("the settings are a sweep, and only one data set can be shown. Choose one value.")
    (choice,), folder = request.choices, arguments.run_dir
    if folder is None:
        return checked_settings(layers.base_problem(request.problem, choice), choice, ranks=None)
    if stored_runs(folder) != [folder] or not (folder / "weights.safetensors").exists():
        raise InputError(f"{folder} holds no finished run. Name the folder of one run of `harness train`.")
    return RunPlan.continued(folder, request.problem, choice, ranks=None).settings


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument(
        "--run-dir", type=flags.path, metavar="DIR", help="a run of `harness train`, for its prediction"
    )
    command.add_argument("--volume", type=int, metavar="N", help="default: the first validation volume")
    command.add_argument(
        "--out", type=flags.path, default=Path("pictures"), metavar="DIR", help="default: pictures"
    )
    add_settings(command)


def main(arguments: Namespace) -> int:
    settings = _settings(arguments)
    if arguments.volume is not None and not 0 <= arguments.volume < settings.volumes:
        raise InputError(f"there is no volume {arguments.volume}. Choose 0 to {settings.volumes - 1}.")

    caches.redirect()
    from fractalbench.harness.report import pictures
    from fractalbench.harness.report.figures import save

    weights: Path | None = arguments.run_dir and arguments.run_dir / "weights.safetensors"
    for name, figure in pictures.draw(settings, arguments.volume, weights):
        console.say(str(save(figure, arguments.out / f"{name}.png")))
    return 0

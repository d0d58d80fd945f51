"""The flags that give settings to unscored work, which `train`, `generate` and `show` share."""

from argparse import SUPPRESS, ArgumentParser, Namespace

from fractalbench import rules
from fractalbench.harness.commands.flags import path
from fractalbench.harness.config import layers
from fractalbench.harness.terminal import console


def add_settings(command: ArgumentParser) -> None:
    command.add_argument("--problem", choices=list(rules.problems()), help="the settings to start from")
    command.add_argument(
        "-c", "--config", type=path, action="append", default=[], metavar="FILE",
        help="a settings file; later files override earlier ones, and flags override files",
    )  # fmt: skip
    command.add_argument("--no-strict", action="store_true", help="only warn of unknown keys")
    flags = command.add_argument_group("settings")
    for key, member in rules.schema("run")["properties"].items():
        flags.add_argument(
            *dict.fromkeys((f"--{key.replace('_', '-')}", f"--{key}")),
            dest=f"setting:{key}",
            nargs="*" if member["type"] == "boolean" else "+",
            metavar="|".join(member.get("enum", "X")),
            help=member.get("description", SUPPRESS),
        )


def read_request(arguments: Namespace, *, quiet: bool = False) -> layers.Request:
    """`quiet` leaves out the warnings, which only one copy of the harness should print."""
    flags = {
        name.removeprefix("setting:"): words
        for name, words in vars(arguments).items()
        if name.startswith("setting:") and words is not None
    }
    given = [*map(layers.file_layer, arguments.config), layers.flag_layer(flags)]
    choices, notes = layers.read_layers(given, strict=not arguments.no_strict)
    for note in () if quiet else notes:
        console.warn(note)
    return layers.Request(arguments.problem, choices, notes)

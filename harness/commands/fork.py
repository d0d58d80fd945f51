"""`harness fork`: the reference as a vendor's own implementation."""

from argparse import ArgumentParser, Namespace

from fractalbench.harness.commands import flags
from fractalbench.harness.implementations import fork
from fractalbench.harness.launch.container import IMAGE_PYTHON
from fractalbench.harness.terminal import console


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("folder", type=flags.path, metavar="DIR", help="a new folder, which names the code")


def main(arguments: Namespace) -> int:
    fork.write_fork(arguments.folder)
    # Comments around the section, so that the output can be appended to a system file as it is.
    console.say(f"# Edit the code in the folder's {fork.PACKAGE}/, and add these lines to a system file.")
    console.say("# To keep a result of the reference too, give that file a system.label.")
    console.say(f"# For ranks in fractalbench's image, the command starts with {IMAGE_PYTHON}.")
    console.say(fork.system_section(arguments.folder).rstrip())
    return 0

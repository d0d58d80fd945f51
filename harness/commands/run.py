"""`harness run`: a campaign from its system file to its figure of merit."""

from argparse import Namespace
from datetime import datetime

from fractalbench import rules
from fractalbench.harness import closing, console
from fractalbench.harness.campaign import Campaign, set_aside
from fractalbench.harness.commands.validate import validate
from fractalbench.harness.launch.supervisor import launch
from fractalbench.reference import lock
from fractalbench.reference.stop import EXIT_STATUS, StopRequest


def _drive(campaign: Campaign) -> bool:
    """Returns whether the campaign finished."""
    with StopRequest() as stop:
        while not stop.requested:
            if (task := campaign.next_task()) is None:
                return True
            with console.following(task.title) as listener:
                outcome = launch(task, campaign.system.launcher, listener, stop)
            console.say(f"{task.title}: {outcome.message}")
            campaign.record(task, outcome)
            if outcome.status == "stopped":
                break
    return False


def main(arguments: Namespace) -> int:
    system, folder = validate(arguments, starting_here=True)
    if arguments.dry_run:
        return 0
    folder.path.parent.mkdir(parents=True, exist_ok=True)
    with lock.exclusive(folder.lock, str(folder.path)):
        closing.require_own_description(system, folder)
        if arguments.new and (earlier := set_aside(folder)):
            console.say(f"The earlier campaign is now in {earlier}")
        campaign = Campaign(system, folder)
        console.say()
        if campaign.is_finished:
            ended = datetime.fromtimestamp(campaign.log(rules.RUNS - 1).all("run_stop")[0].time_ms / 1000)
            console.say(
                f"This campaign finished on {ended.astimezone():%Y-%m-%d at %H:%M:%S %Z}, and nothing "
                "was run. Use --new to measure afresh."
            )
        elif not _drive(campaign):
            console.say("Stopped. Run the same command to continue.")
            return EXIT_STATUS
        return closing.close(campaign)

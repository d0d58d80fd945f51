"""`harness run`: a campaign from its system file to its figure of merit."""

from argparse import Namespace
from contextlib import ExitStack
from datetime import datetime

from fractalbench import rules
from fractalbench.harness import batch, closing, console
from fractalbench.harness.campaign import Campaign, set_aside
from fractalbench.harness.commands.validate import validate
from fractalbench.harness.launch.site import Site
from fractalbench.harness.launch.supervisor import launch
from fractalbench.reference import lock
from fractalbench.reference.stop import EXIT_STATUS, StopRequest


def _drive(campaign: Campaign, site: Site) -> bool:
    """Returns whether the campaign finished."""
    with StopRequest(campaign.folder.work / "stop" if site.relay else None) as stop:
        while not stop.requested:
            if (task := campaign.next_task()) is None:
                return True
            with console.following(task.title) as listener:
                outcome = launch(task, site, listener, stop)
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
    site = system.site(arguments.results, arguments.relay)
    with ExitStack() as held:
        held.enter_context(lock.exclusive(folder.lock, str(folder.path)))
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
        elif batch.is_needed(system) and not site.relay:
            script = batch.write_script(system, site, arguments.system, arguments.results, folder)
            # The job may start at once, and needs the lock.
            held.close()
            batch.submit(script)
            return 0
        elif not _drive(campaign, site):
            console.say("Stopped. Run the same command to continue.")
            return EXIT_STATUS
        return closing.close(campaign)

"""The former name of `LauncherSettings`."""

from fractalbench.harness.launch.settings import LauncherSettings

Launcher = LauncherSettings

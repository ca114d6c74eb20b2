"""The `farcall` command: its sub-commands, and the one place where errors become a line."""

import io
import os
import sys

# gRPC reads this when it is imported. What it would log, farcall reports in its own words.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import typer

import farcall
from farcall_cli import bench, docker, executables, profile, publish, run, serve, status
from farcall_cli.flag_groups import with_groups

USAGE_ERROR = 2

app = typer.Typer(
    help="Run, time and serve tensor programs on another machine.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"auto_envvar_prefix": "FARCALL"})(serve.serve)
app.command()(status.status)
app.command()(publish.publish)
app.command()(publish.rollback)
app.command()(with_groups(run.run))
app.command()(with_groups(bench.bench))
app.command()(with_groups(profile.profile))
app.command()(executables.inspect)
app.command("compile")(executables.compile_file)
app.add_typer(docker.app, name="docker")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may lie outside the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:] == ["--version"]:
        return print(farcall.__version__)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="farcall", standalone_mode=False))
    except farcall.Error as error:
        message, code = str(error), USAGE_ERROR if isinstance(error, farcall.InvalidArgument) else 1
    except typer.TyperException as error:
        message, code = error.format_message(), USAGE_ERROR
    print("farcall:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(code)

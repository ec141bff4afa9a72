"""The `fedbus` command. Each subcommand has a module, which is imported only when it is used."""

from pkgutil import resolve_name
from typing import Any

import click

from federation.cli.failures import in_one_line

_SUMMARIES = {
    "init": "Write the party files and keys of a new federation.",
    "run": "Start every party on this machine.",
    "flower": "Play a party's part in a Flower app.",
    "send": "Send a table, a file or a folder to a party.",
    "receive": "Receive a table, a file or a folder from a party.",
    "relay": "Serve a federation over HTTPS.",
    "doctor": "Check a party's setup, its broker and its peers.",
    "permissions": "Print the narrowest rights on RabbitMQ.",
    "status": "Show what a party's job is doing, or has left.",
    "sessions": "List a party's sessions and runs, with their sizes.",
    "clean": "Remove what dead jobs left.",
    "keygen": "Write a private key, and print its public half.",
    "member": "Add or remove a party, or replace its key.",
    "audit": "Read and check audit logs.",
    "import-fate": "Write a party file from FATE's configuration.",
    "demo": "Train a model across three parties.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = resolve_name(f"{__name__}.{name}:{name}")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARIES.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with in_one_line():
            return super().invoke(ctx)


@click.group(cls=_Commands)
@click.version_option(package_name="fedbus")
def main() -> None:
    """Move objects and tables between the parties of a federated job.

    Example: fedbus init job --parties guest:9999,host:10000
    """

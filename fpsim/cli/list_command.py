"""`fpsim list`."""

from __future__ import annotations

import click

from fpsim.cli.shared import flags
from fpsim.cli.shared.terminal import show
from fpsim.errors import unknown
from fpsim.report.catalogue import catalogue, catalogue_text
from fpsim.strict_json import SCHEMA


@flags.command("list")
@click.argument("section", required=False, metavar="[formats|blocks|roundings|orders|devices|schedulers|generators]")
@flags.json
def command(section: str | None, as_json: bool) -> None:
    """List everything that has a name, or one section of it.

    \b
    Examples:
      fpsim list
      fpsim list orders
    """
    sections = catalogue()
    if section is not None:
        if section not in sections:
            raise unknown("section", section, sections)
        sections = {section: sections[section]}
    header = {"schema": SCHEMA, "value": None, "bits": None, "settings": {"section": section}}
    show(as_json, lambda: {**header, **sections}, lambda: catalogue_text(sections))

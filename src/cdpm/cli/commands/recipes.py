"""Print the reference of the keys in a training recipe, as Markdown."""

import argparse

from cdpm.cli.command import Report
from cdpm.training.recipe import list_recipe_names
from cdpm.training.recipe_reference import RecipeKey, list_recipe_keys

INTRODUCTION = """# Recipe keys

These are the keys of a [training recipe](training.md#recipes). A misspelt key is an error.
Equation, section and table numbers refer to the [CDPM paper](cdpm.md).
This page is generated from the code by `cdpm recipes > docs/recipes.md`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments."""


def run(arguments: argparse.Namespace) -> Report:
    tables = list_recipe_keys()
    sections = [f"## {heading}\n\n{_format_keys(keys)}" for heading, keys in tables.items()]
    data = {heading: [key._asdict() for key in keys] for heading, keys in tables.items()}
    text = "\n\n".join([INTRODUCTION, *sections])
    return Report({"recipes": list_recipe_names(), "tables": data}, text)


def _format_keys(keys: list[RecipeKey]) -> str:
    """The columns are not padded, because descriptions are longer than a terminal's line."""
    rows = [("key", "values", "default", "meaning"), ("---",) * 4]
    rows += [(f"`{key.name}`", key.values, key.default, key.description) for key in keys]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)

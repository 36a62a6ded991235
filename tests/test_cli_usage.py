"""Mistakes that the argument parser must catch itself, under every supported typer and click."""

import pytest

from jaxlogit.cli import main


@pytest.mark.parametrize("command", ["fit", "table", "many", "predict", "evaluate"])
def test_a_bare_command_says_what_is_missing_and_has_help(command, capsys):
    assert main([command]) == 2
    out, err = capsys.readouterr()
    assert not out and err.splitlines()[-1].startswith("Error: Missing argument")
    assert main([command, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"Usage: jaxlogit {command}")


def test_a_bad_value_names_its_option(capsys):
    assert main(["fit", "data.csv", "y ~ x", "--bootstrap", "many"]) == 2
    assert "Error: Invalid value for '--bootstrap': " in capsys.readouterr().err

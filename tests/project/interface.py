"""Describes signatures and command lines as plain data, so that releases can be compared."""

import argparse
import inspect
import pkgutil
import runpy
import sys
from unittest import mock


def parameters(name):
    """Each parameter of the callable with this dotted name, as "name kind" and "=default"."""
    return [
        f"{each.name} {each.kind.name}"
        + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    ]


def run_example(script, *arguments):
    """Runs an example in this process, as `python script *arguments` would."""
    with (
        mock.patch.object(sys, "argv", [str(script), *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
    ):
        runpy.run_path(str(script), run_name="__main__")


class _Parsing(Exception):
    """Stops an example when it is about to parse its command line, and carries the parser."""


def flags(script):
    """For each of an example's flags, its action, the number of its values and its choices."""

    def stop(parser, *_):
        raise _Parsing(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            run_example(script)
    except _Parsing as parsing:
        (parser,) = parsing.args
    return {
        flag: {
            "action": type(action).__name__,
            "values": action.nargs,
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for action in parser._actions
        for flag in action.option_strings
    }

"""Prints what a program can depend on in the installed tesferry, one fact to a line.

A release's lines are kept in tests/golden/, and every later release must still print all of them.
It runs on any release, so it knows no module but the package's root and the commands' entry points.
"""

import dataclasses
import inspect
import pkgutil
from importlib import import_module

import click
from prometheus_client import REGISTRY

import tesferry
from tesferry.v1.config_pb2 import Config
from tesferry.v1.receipt_pb2 import Receipt
from tesferry_cli.filer.command import main as filer
from tesferry_cli.main import COMMANDS
from tesferry_cli.main import tesferry as command_line


def exports():
    for name in tesferry.__all__:
        value = getattr(tesferry, name)
        yield from parameters(name, value)
        if not inspect.isclass(value):
            continue
        yield from (
            f"python {name} is a {base.__name__}" for base in value.__mro__ if _is_api(base)
        )
        if dataclasses.is_dataclass(value):
            fields = (field.name for field in dataclasses.fields(value))
            yield from (f"python {name}.{field}" for field in fields if field[0] != "_")
        for member, method in inspect.getmembers(value):
            if member[0] != "_" and not hasattr(Exception, member):
                yield from parameters(f"{name}.{member}", method)


def _is_api(base):
    return base is Exception or base.__name__ in tesferry.__all__


def parameters(name, value):
    yield f"python {name}"
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return
    listed = [p for p in inspect.signature(value).parameters.values() if p.name[0] != "_"]
    required = [p.name for p in listed if p.default is p.empty]
    yield f"python {name} requires ({', '.join(required)})"
    for position, parameter in enumerate(listed):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
        yield f"python {name} takes {parameter.name}{place}"


def flags(name, command):
    yield f"command {name}"
    required = [
        p.opts[0] if isinstance(p, click.Option) else "ARGUMENT"
        for p in command.params
        if p.required
    ]
    yield f"command {name} requires ({', '.join(sorted(required))})"
    for parameter in command.params:
        is_option = isinstance(parameter, click.Option)
        for flag in [*parameter.opts, *parameter.secondary_opts] if is_option else ["ARGUMENT"]:
            yield f"command {name} {flag}{' VALUE' * (is_option and not parameter.is_flag)}"
            choices = getattr(parameter.type, "choices", ())
            yield from (f"command {name} {flag} may be {choice}" for choice in choices)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in COMMANDS if command is command_line else command.list_commands(context):
            yield from flags(f"{name} {child}", command.get_command(context, child))


def fields(name, message, above=()):
    for field in message.fields:
        place = name + field.json_name
        yield place
        if field.enum_type:
            yield from (f"{place} may be {value.name}" for value in field.enum_type.values)
        inner = field.message_type
        if inner and inner.file.package == "tesferry.v1" and inner not in above:
            yield from fields(f"{place}.", inner, (*above, message))


def metrics():
    import_module("tesferry_cli.services")
    for service in ("planner", "transfer", "verifier"):
        package = import_module(f"tesferry_{service}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    for name, metric in REGISTRY._names_to_collectors.items():
        if name.startswith("tesferry_"):
            yield f"metric {name} is a {metric._type}"
            yield from (f"metric {name} has the label {label}" for label in metric._labelnames)


def surface():
    return {
        *exports(),
        *flags("tesferry", command_line),
        *flags("filer", filer),
        *fields("config ", Config.DESCRIPTOR),
        *fields("receipt ", Receipt.DESCRIPTOR),
        *metrics(),
    }


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")

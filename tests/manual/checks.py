"""What can be checked of a block without running it."""

import ast
import contextlib
import re
import subprocess
import tomllib
from unittest import mock

import typer.main

from manual.sections import AGENTS, BACKENDS, ENVIRONMENTS
from tests.manual.pages import ROOT, commands, words
from tinsmith import api
from tinsmith.backends.vllm.settings import InferenceSettings
from tinsmith.cli.app import app
from tinsmith.core.options import ModelOptions
from tinsmith.launch import server
from tinsmith.trainer.config.loading import load_config

OPERATOR = re.compile(r"[();<>|&]+")
ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)


def syntax(block):
    if block.language == "python":
        compile(block.text, block.where, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    elif block.language == "toml":
        tomllib.loads(block.text)
    elif block.language in ("sh", "console"):
        subprocess.run(
            ["bash", "-n"],
            input="\n".join(line for line, _ in commands(block)),
            text=True,
            check=True,
        )


def command(line):
    """Flags and settings must be ours, and so must the targets of `make` and the extras of `pip
    install`.
    """
    parts = [[]]
    for word in words(line):
        if OPERATOR.fullmatch(word):
            parts.append([])
        elif parts[-1] or not ASSIGNMENT.fullmatch(word):
            parts[-1].append(word)
    for program, *arguments in filter(None, parts):
        if program.rpartition("/")[2] == "tinsmith":
            _tinsmith(arguments)
        elif program == "make":
            targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
            unknown = {each for each in arguments if "=" not in each} - set(targets)
            assert not unknown, f"make has no target {unknown}"
        elif program == "pip":
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
                "optional-dependencies"
            ]
            unknown = {
                name for each in re.findall(r"\.\[(.*?)\]", line) for name in each.split(",")
            } - set(extras)
            assert not unknown, f"there is no extra {unknown}"


def config(given, overrides=None, **options):
    """With the tables that a run checks only once it uses them."""
    run = load_config(given, overrides or {}, **options)
    placing = {
        key: getattr(run, key)
        for key in ("backend", "backend_config", "inference_config", "ray_address")
    }
    _model(ModelOptions(run.model, **placing))
    agent = dict(run.agent)
    if agent:
        AGENTS[agent.pop("name")].parse(agent, "agent")
    for name in run.environment.config.keys() & ENVIRONMENTS.keys():
        ENVIRONMENTS[name].parse(run.environment.config[name], name)


def _model(options):
    BACKENDS[options.backend].from_mapping(options.backend_config)
    if options.inference_config:
        InferenceSettings.from_mapping(options.inference_config)


class _Checked(Exception):
    """The command would now load a model."""


def _tinsmith(arguments):
    def serve(served, *_):
        _model(served.bases[0])

    def resolve(given, overrides, **options):
        config(given, overrides, **options)
        raise _Checked

    found = typer.main.get_command(app)
    if arguments[0] in ("serve", "train", "eval"):
        with (
            contextlib.suppress(_Checked),
            mock.patch.object(server, "serve", serve),
            mock.patch.object(api, "resolve_config", resolve),
        ):
            found.main(arguments, standalone_mode=False)
        return
    while hasattr(found, "commands"):
        found = found.commands[arguments[0]]
        arguments = arguments[1:]
    found.make_context("tinsmith", arguments)

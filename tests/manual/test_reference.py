"""docs/settings.md is what the code says today, and leaves no setting out."""

import dataclasses

import pytest
from pydantic import Field

from manual import reference, sections
from manual.fields import default_of, fields_of, table_in, type_of
from tinsmith.agents.registry import BUILT_INS as AGENTS
from tinsmith.cli.data_flags import FlagSource
from tinsmith.core.lora_options import MetadataOptions
from tinsmith.core.options import BACKENDS
from tinsmith.core.settings import Settings
from tinsmith.envs.registry import BUILT_INS as ENVIRONMENTS
from tinsmith.system import plugins


def test_the_page_is_up_to_date():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `make docs`"


def test_every_agent_environment_backend_and_table_is_in_it():
    assert (set(sections.AGENTS), set(sections.ENVIRONMENTS)) == (set(AGENTS), set(ENVIRONMENTS))
    assert set(sections.BACKENDS) == set(BACKENDS)
    for name, plugin in (AGENTS | ENVIRONMENTS).items():
        plugins.load(plugin, name)

    def family(settings):
        return [settings, *(each for child in settings.__subclasses__() for each in family(child))]

    shown = [each.settings for each in (*sections.OF_A_RUN, *sections.OF_A_SERVER) if each.settings]
    shown += [
        table for each in shown for field in fields_of(each) if (table := table_in(field.hint))
    ]
    declared = {each for each in family(Settings) if each.__module__.startswith("tinsmith.")}
    declared.discard(FlagSource)  # a `DataSource` with no keys of its own
    declared.discard(MetadataOptions)  # part of a request, which docs/models.md describes
    assert declared <= {base for each in shown for base in each.__mro__}


class Described(Settings):
    share: float | None = Field(1e-5, gt=0, le=1)
    """Of the
    whole."""
    names: list[str]
    """Who."""


@dataclasses.dataclass
class Undescribed:
    size: int = 1


def test_a_field_is_told_by_its_type_bounds_default_and_the_string_below_it():
    assert [
        (each.name, type_of(each.hint, str), default_of(each.default), each.meaning)
        for each in fields_of(Described)
    ] == [
        ("share", "number > 0, ≤ 1", "`1e-5`", "Of the whole."),
        ("names", "list of text", "required", "Who."),
    ]


def test_a_setting_without_a_description_is_refused(monkeypatch):
    monkeypatch.setattr(reference, "OF_A_SERVER", [sections.Section("## New", Undescribed)])
    with pytest.raises(ValueError, match="size, in New, has no description"):
        reference.page()

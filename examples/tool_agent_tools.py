"""The tool of tool_agent.toml, which names it as "tool_agent_tools:lookup"."""

from tinsmith import ToolContext


def lookup(name: str, context: ToolContext) -> str:
    """Finds a person's record."""
    person = context.row.extras
    if name != person["name"]:
        return "Nobody has that name."
    return f"{name} is a {person['job']} in {person['city']} and keeps a {person['pet']}."

"""The tool of tool_agent.toml, which names it as "tool_agent_tools:lookup"."""

from tinsmith import ToolContext


def lookup(query: str, context: ToolContext) -> str:
    """Finds a record."""
    person = context.row.extras
    if query != person["name"]:
        return "There is no such record."
    return f"{query} is a {person['job']} in {person['city']} and keeps a {person['pet']}."

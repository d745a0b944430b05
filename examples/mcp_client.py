"""Use the tools of an MCP server, and ask before the one that changes something.

This file is also the server: the agent starts it again with the argument `serve`.
"""

import sys

from treadle import MCP, Agent
from treadle.testing import Script, call


def serve() -> None:
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("warehouse")

    @server.tool()
    def stock(item: str) -> int:
        """How many of an item are on the shelf."""
        return {"belts": 3, "needles": 120}.get(item, 0)

    @server.tool()
    def order(item: str, count: int) -> str:
        """Order more of an item."""
        return f"Ordered {count} {item}."

    server.run()


def main() -> None:
    model = Script([call("stock", item="belts"), call("order", item="belts", count=7), "Seven are on order."])
    warehouse = MCP([sys.executable, __file__, "serve"], name="warehouse", approval=["order"])
    agent = Agent(model, tools=[warehouse])

    run = agent.run_sync("Keep ten belts in stock.")
    [waiting] = run.pending
    print(f"{run.status}: {waiting.name} {waiting.arguments}")

    run = agent.resume_sync(run, approve=[waiting.id])
    for message in run.messages:
        if message.role == "tool":
            print(f"result: {message.text}")
    print(f"{run.status}: {run.output}")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()

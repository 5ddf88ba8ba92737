"""An MCP server over stdio; or, given the descriptor of a listening socket, over HTTP."""

import asyncio
import os
import socket
import sys
import time
from collections import Counter

from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

NUMBER = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}
NAMES = ("pid", "count", "meet", "hang", "die", "refuse", "reject", "data", "mixed", "secret")
counts, barriers = Counter(), {}


async def list_tools(context, params):
    start = int((params and params.cursor) or 0)
    hints = types.ToolAnnotations(read_only_hint="--writes" not in sys.argv)
    names = NAMES[start : start + 4]
    page = [types.Tool(name=name, input_schema=NUMBER, annotations=hints) for name in names]
    more = str(start + 4) if NAMES[start + 4 :] else None
    return types.ListToolsResult(tools=page, next_cursor=more)


def said(value, *more, **fields):
    return types.CallToolResult(content=[types.TextContent(text=str(value)), *more], **fields)


async def call_tool(context, params):
    headers = context.request.headers if context.request else {}
    match params.name:
        case "count":
            counts[session := headers.get("mcp-session-id")] += 1
            return said(counts[session])
        case "meet":
            n = params.arguments["n"]
            await barriers.setdefault(n, asyncio.Barrier(n)).wait()
        case "hang":
            time.sleep(params.arguments.get("n", 0))  # which stalls the whole server
            await asyncio.Event().wait()
        case "die":
            print("out of memory", file=sys.stderr, flush=True)
            os._exit(1)
        case "refuse":
            return said("not today", is_error=True)
        case "reject":
            raise MCPError(-32000, "no such thing")
        case "data":
            return types.CallToolResult(content=[], structured_content={"é": [1]})
        case "mixed":
            image = types.ImageContent(data="AAAA", mime_type="image/png")
            note = types.TextResourceContents(uri="file:///note", text="a note")
            link = types.ResourceLink(uri="file:///big", name="big")
            return said("see", image, types.EmbeddedResource(resource=note), link)
        case "secret":
            return said(headers.get("authorization") or os.environ.get("SHOP_KEY"))
    return said(os.getpid())


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if sys.argv[-1].isdigit():
    import uvicorn

    config = uvicorn.Config(server.streamable_http_app(), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[-1]))])
else:
    asyncio.run(over_stdio())

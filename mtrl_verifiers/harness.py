"""A chat loop in this process. verifiers' own installs a program, and starts it for each turn."""

import json
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

_NO_LIMIT = aiohttp.ClientTimeout(total=None)


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """It runs the task's MCP tools itself. Calls to a task's `tools` go back to the environment."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        chat = [{"role": "system", "content": system}] if system else []
        chat += (
            [{"role": "user", "content": prompt}]
            if isinstance(prompt, str)
            else map(message_to_wire, prompt)
        )
        async with AsyncExitStack() as stack:
            addresses = {"mcpServers": {name: {"url": url} for name, url in mcp_urls.items()}}
            schemas, dispatch, servers = await connect_mcp(addresses, stack)
            tools = schemas or getattr(data, "tools", None)
            headers = {"Authorization": f"Bearer {secret}"}
            http = await stack.enter_async_context(
                aiohttp.ClientSession(headers=headers, timeout=_NO_LIMIT)
            )
            while True:
                request = {
                    "model": ctx.model,
                    "messages": chat,
                    **({"tools": tools} if tools else {}),
                }
                async with http.post(f"{endpoint}/chat/completions", json=request) as reply:
                    if not reply.ok:  # which is also how verifiers ends an episode at a limit
                        return vf.ProgramResult(1, "", await reply.text())
                    message = (await reply.json())["choices"][0]["message"]
                if not (schemas and message.get("tool_calls")):
                    return vf.ProgramResult(0, "", "")
                chat.append(message)
                for call in message["tool_calls"]:
                    result = await _result(call["function"], servers, dispatch)
                    chat.append({"role": "tool", "tool_call_id": call["id"], "content": result})


async def _result(function: dict[str, str], servers: Any, dispatch: Any) -> Any:
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except ValueError:
        arguments = None
    if function["name"] not in dispatch or not isinstance(arguments, dict):
        return f"Error: call one of {', '.join(dispatch)}, with a JSON object of arguments."
    return await call_mcp(servers, dispatch, function["name"], arguments)

"""Uses the server through Anthropic's and OpenAI's official SDKs: clients.py HOTSEAT [MODEL].

The SDKs check every response and event against their own types. The replies are few and short, for a debug build.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anthropic
import openai

OPTIONS = "serve --port 0 -dev cpu --temp 0 -c 1024 --api-key key"
CLIENT: dict[str, Any] = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}
QUESTION = "What is the capital of France? Answer with one word."
ERRAND = "Use the weather tool to get the weather in Oslo."
TOO_LONG = "word " * 2000
WEATHER = {"name": "weather", "description": "The weather in a city"}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}


@contextmanager
def refused(kind: type[Exception], words: str) -> Iterator[None]:
    """Expects an SDK's error, with these words in the body of the response."""
    try:
        yield
    except (anthropic.APIStatusError, openai.APIStatusError) as error:
        assert words in str(error.body) and isinstance(error, kind), error
    else:
        raise AssertionError(f"there was no {kind.__name__}")


def user(content: Any) -> Any:
    return {"role": "user", "content": content}


def use_messages(client: anthropic.Anthropic) -> None:
    request: Any = {"model": "any", "max_tokens": 40}
    with client.messages.stream(**request, messages=[user(QUESTION)]) as stream:
        assert "Paris" in "".join(stream.text_stream)
        usage = stream.get_final_message().usage
    count = client.messages.count_tokens(model="any", messages=[user(QUESTION)])
    assert count.input_tokens == usage.input_tokens + (usage.cache_read_input_tokens or 0), (count, usage)

    request["tools"] = [WEATHER | {"input_schema": CITY}]
    with client.messages.stream(**request, messages=[user(ERRAND)], tool_choice={"type": "any"}) as stream:
        reply = stream.get_final_message()
    call = reply.content[-1]
    assert reply.stop_reason == "tool_use" and call.type == "tool_use" and "city" in call.input, reply

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny."}
    history: Any = [user(ERRAND), {"role": "assistant", "content": reply.content}, user([result])]
    later = client.messages.create(**request | {"max_tokens": 2}, messages=history)
    assert later.stop_reason == "max_tokens" and later.usage.cache_read_input_tokens, later

    with refused(anthropic.BadRequestError, "prompt is too long"):
        client.messages.create(**request, messages=[user(TOO_LONG)])
    with refused(anthropic.AuthenticationError, "authentication_error"):
        client.with_options(api_key="wrong").messages.create(**request, messages=[user(QUESTION)])


def use_responses(client: openai.OpenAI) -> None:
    request: Any = {"model": "any", "max_output_tokens": 40}
    with client.responses.stream(**request, input=QUESTION) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert "Paris" in text and stream.get_final_response().output_text == text, text

    request["tools"] = [WEATHER | {"type": "function", "parameters": CITY, "strict": False}]
    with client.responses.stream(**request, input=ERRAND, tool_choice="required") as stream:
        reply = stream.get_final_response()
    call = reply.output[-1]
    assert call.type == "function_call" and "city" in json.loads(call.arguments), reply

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny."}
    history: Any = [user(ERRAND), *(item.model_dump(exclude_none=True) for item in reply.output), result]
    later = client.responses.create(**request | {"max_output_tokens": 2}, input=history)
    assert later.status == "incomplete" and later.usage and later.usage.input_tokens_details.cached_tokens, later

    with refused(openai.BadRequestError, "context_length_exceeded"):
        client.responses.create(**request, input=TOO_LONG)
    with refused(openai.BadRequestError, "previous_response_id"):
        client.responses.create(**request, input=QUESTION, previous_response_id=reply.id)


def use_chat(client: openai.OpenAI) -> None:
    function = WEATHER | {"parameters": CITY, "strict": True}
    request: Any = {"model": "any", "max_tokens": 40, "tools": [{"type": "function", "function": function}]}
    with client.chat.completions.stream(**request, messages=[user(ERRAND)], tool_choice="required") as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls" and choice.message.tool_calls, choice
    assert "city" in json.loads(choice.message.tool_calls[0].function.arguments), choice


def wait_for_health(client: openai.OpenAI) -> None:
    """If the model cannot be loaded the server ends, and this fails to connect."""
    while True:
        try:
            client.get("/health", cast_to=object)
            return
        except openai.InternalServerError:
            time.sleep(0.2)


def main() -> None:
    model = ["-m", sys.argv[2]] if sys.argv[2:] else []
    with subprocess.Popen([sys.argv[1], *OPTIONS.split(), *model], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            address = server.stderr.readline().split()[-1]
            client = openai.OpenAI(base_url=f"{address}/v1", **CLIENT)
            wait_for_health(client)
            use_messages(anthropic.Anthropic(base_url=address, **CLIENT))
            use_responses(client)
            use_chat(client)
        finally:
            server.kill()


if __name__ == "__main__":
    main()

"""The official SDKs and the gRPC examples against a real model. It needs the packages in .ci/requirements.txt.

cargo build --workspace --bins --examples && python tests/clients/sdks.py
"""

import json
import os
import subprocess
import sys
import unittest
from typing import Any, Literal

import anthropic
import openai
import pydantic
from serving import ROOT, SMALL_MODEL, serving

KEY = "a-key-for-tests"
CONTEXT = 1024
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "How warm is it in Paris?"}]
RESULT = "It is 23 degrees in Paris."
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
Capital = pydantic.create_model("Capital", city=Literal["Rome", "Paris"], in_europe=bool)
server: Any = None


def setUpModule() -> None:
    global server
    options = ["--devices", "cpu", "--threads", "1", "--context", str(CONTEXT), "--api-key", KEY]
    server = unittest.enterModuleContext(serving(os.environ.get("MODEL", SMALL_MODEL), *options))


class OpenAi(unittest.TestCase):
    base = {"model": "any", "temperature": 0, "max_tokens": 40}

    def setUp(self) -> None:
        self.client = self.enterContext(
            openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        )
        self.chat = self.client.chat.completions

    def test_a_stream_is_the_whole_answer(self) -> None:
        whole = self.chat.create(messages=QUESTION, **self.base)
        self.assertIn("Paris", whole.choices[0].message.content)
        with self.chat.stream(
            messages=QUESTION, stream_options={"include_usage": True}, **self.base
        ) as stream:
            streamed = stream.get_final_completion()
        self.assertEqual(streamed.choices[0].message.content, whole.choices[0].message.content)
        self.assertEqual(streamed.usage.total_tokens, whole.usage.total_tokens)

    def test_a_tool_round_trip(self) -> None:
        tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
        forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        with self.chat.stream(messages=WEATHER, **forced, **self.base) as stream:
            choice = stream.get_final_completion().choices[0]
        (call,) = choice.message.tool_calls
        self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", "weather"))
        self.assertEqual(json.loads(call.function.arguments), {"city": "Paris"})
        messages = [*WEATHER, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
        answer = self.chat.create(messages=messages, tools=tools, **self.base)
        self.assertIn("23", answer.choices[0].message.content)
        self.assertGreater(answer.usage.prompt_tokens_details.cached_tokens, 0)

    def test_a_schema(self) -> None:
        answer = self.chat.parse(messages=QUESTION, response_format=Capital, **self.base)
        self.assertEqual(answer.choices[0].message.parsed.city, "Paris")

    def test_echo_scores_what_was_generated_and_a_bias_bans_it(self) -> None:
        def complete(prompt: str, **options: Any) -> Any:
            return self.client.completions.create(
                model="any", prompt=prompt, temperature=0, **options
            ).choices

        (first,) = complete("One, two, three,", max_tokens=1, logprobs=0)
        (echo,) = complete("One, two, three," + first.text, max_tokens=0, logprobs=0, echo=True)
        self.assertEqual((echo.text, echo.logprobs.token_logprobs[0]), ("One, two, three, four", None))
        self.assertAlmostEqual(echo.logprobs.token_logprobs[-1], first.logprobs.token_logprobs[0], delta=0.1)
        counted = complete("1, 2, 3", max_tokens=1, n=2)
        # The comma is token 28.
        banned = complete("1, 2, 3", max_tokens=1, logit_bias={"28": -100})
        self.assertEqual([choice.text == "," for choice in counted + banned], [True, True, False])

    def test_errors(self) -> None:
        with self.assertRaises(openai.BadRequestError) as refused:
            self.chat.create(messages=QUESTION, verbosity="low", **self.base)
        self.assertEqual(refused.exception.param, "verbosity")
        with self.assertRaisesRegex(openai.BadRequestError, f"2000 tokens.*holds {CONTEXT}"):
            self.client.completions.create(prompt=[5] * 2000, stream=True, **self.base)
        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()


class Anthropic(unittest.TestCase):
    base = {"model": "any", "max_tokens": 40, "extra_body": {"temperature": 0}}

    def setUp(self) -> None:
        self.client = self.enterContext(anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0))
        self.messages = self.client.messages

    def test_a_stream_is_the_whole_answer_and_as_long_as_counted(self) -> None:
        whole = self.messages.create(messages=QUESTION, **self.base)
        self.assertIn("Paris", whole.content[0].text)
        with self.messages.stream(messages=QUESTION, **self.base) as stream:
            self.assertEqual("".join(stream.text_stream), whole.content[0].text)
            usage = stream.get_final_message().usage
        counted = self.messages.count_tokens(model="any", messages=QUESTION)
        self.assertEqual(counted.input_tokens, usage.input_tokens + usage.cache_read_input_tokens)

    def test_a_tool_round_trip(self) -> None:
        tools = [{"name": "weather", "input_schema": SCHEMA}]
        forced = {"tools": tools, "tool_choice": {"type": "tool", "name": "weather"}}
        with self.messages.stream(messages=WEATHER, **forced, **self.base) as stream:
            message = stream.get_final_message()
        (call,) = message.content
        self.assertEqual(
            (message.stop_reason, call.name, call.input), ("tool_use", "weather", {"city": "Paris"})
        )
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        messages = [
            *WEATHER,
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": [result]},
        ]
        self.assertIn("23", self.messages.create(messages=messages, tools=tools, **self.base).content[0].text)

    def test_errors(self) -> None:
        with self.assertRaisesRegex(anthropic.BadRequestError, "thinking: this model does not reason"):
            self.messages.create(
                messages=QUESTION, thinking={"type": "enabled", "budget_tokens": 9}, **self.base
            )
        with self.assertRaisesRegex(anthropic.BadRequestError, rf"\d{{4}} tokens > {CONTEXT - 1}"):
            self.messages.create(messages=[{"role": "user", "content": "a " * 2000}], **self.base)
        with self.assertRaisesRegex(anthropic.AuthenticationError, "authentication_error"):
            self.client.with_options(api_key="wrong").models.list()
        self.assertEqual([model.type for model in self.client.models.list()], ["model"])


class GrpcExamples(unittest.TestCase):
    def check(self, *command: Any) -> None:
        environment = {**os.environ, "TANDEM_API_KEY": KEY}
        output = subprocess.check_output([*command, QUESTION[0]["content"]], env=environment, text=True)
        self.assertRegex(output, r"\n\[\d+ tokens match their digest; VERIFY_STANDARD, 0 repairs\]\n$")

    def test_rust(self) -> None:
        self.check(ROOT / "target/debug/examples/chat", server.url)

    def test_python(self) -> None:
        self.check(sys.executable, ROOT / "client/examples/chat.py", server.address)


if __name__ == "__main__":
    unittest.main(verbosity=2)

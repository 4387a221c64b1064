"""Random conversations as clients store them, flaws included. Each text is a tag like `u7x`."""

import random
from itertools import count

from tests.chat_samples import WEATHER
from treadle.chat.conversation import Message, Tool, ToolCall

ODD_PARAMETERS = [
    {},
    {"type": "object"},
    {"type": "object", "properties": {"a": True}},
    {"type": "object", "properties": {"a": {}, "items": {"type": ["string", "null"]}}},
    {"type": "object", "properties": {"a": {"type": "array"}}, "required": None},
    {"type": "object", "properties": {"a": {"type": "array", "items": [{"type": "string"}]}}},
    {"properties": {"a": {"anyOf": [{"$ref": "#/$defs/b"}]}}, "$defs": {"b": {"enum": [1, None]}}},
    {"type": "object", "properties": {"a": {"type": "object", "additionalProperties": False}}},
    {"type": "object", "properties": {"a": {"type": "string", "description": 5}}},
    {"type": "object", "properties": ["a"]},
]


class History:
    def __init__(self, seed):
        self._random, self._numbers = random.Random(seed), count()
        self.messages = []
        self.tools = []
        self.tool_texts = []  # which a template may put anywhere
        self.system_texts = []  # likewise
        self.orders = [[]]  # each lists texts in the order that the prompt must have
        self.ends = []  # the numbers of messages after which the model was prompted
        self._add_tools()
        for _ in range(self._random.choice([0, 1, 1, 2])):
            self.system_texts.append(self._tag("s"))
            self.messages.append(Message("system", self.system_texts[-1]))
        if self._chance(0.75):
            self._say("user")
            self.ends.append(len(self.messages))
        for _ in range(self._random.randint(1, 4)):
            self._exchange()
            self.ends.append(len(self.messages))

    def _add_tools(self):
        if self._chance(0.8):
            self.tools.append(Tool(WEATHER))
        if self.tools and self._chance(0.5):
            name, parameters = self._tag("f"), self._random.choice(ODD_PARAMETERS)
            described = {"description": "Odd."} if self._chance(0.5) else {}
            self.tools.append(Tool({"name": name, **described, "parameters": parameters}))
            self.tool_texts.append(name)

    def _exchange(self):
        if self._chance(0.15):
            self._say("assistant")
        if self._chance(0.6):
            self._call()
            roles = self._random.choices(["system", "user", "tool"], k=self._random.randint(-1, 2))
        else:
            self._say("assistant")
            roles = self._random.choices(["system", "user", "user", "tool"], k=2)
        for role in roles:
            self._say(role)

    def _say(self, role):
        text = "" if self._chance(0.15) else self._tag(role[0])
        self.orders[0] += [text] if text else []
        self.messages.append(Message(role, text, tool_call_id="lost" if role == "tool" else ""))
        if role == "assistant" and self._chance(0.5):
            self.messages[-1].reasoning = "Hmm."

    def _call(self):
        self._say("assistant")
        turn, number = self.messages[-1], self._random.randint(1, 3)
        flaw = self._random.choice(["", "shuffled", "unanswered", "same ids", "no ids", "reused"])
        results = []
        for place in range(number):
            by_flaw = {"same ids": "same", "no ids": "", "reused": f"call_{place}"}
            call_id = by_flaw.get(flaw, f"call_{self._tag('i')}")
            turn.tool_calls.append(ToolCall(call_id, "get_weather", {"city": self._tag("c")}))
            results.append(Message("tool", self._tag("r"), tool_call_id=call_id))
        if flaw == "unanswered":
            results[self._random.randrange(number)] = None
        calls = [call.arguments["city"] for call in turn.tool_calls]
        answers = [result.content if result else None for result in results]
        # Either every call and then every result, or each call with its result.
        self.orders.append(calls)
        self.orders.append([text for text in answers if text])
        self.orders += [[call, text] for call, text in zip(calls, answers, strict=True) if text]
        self.orders[0] += [calls[0], answers[-1] or calls[-1]] if number > 1 else calls
        self.orders[0] += [answers[0]] if number == 1 and answers[0] else []
        results = [result for result in results if result]
        if flaw in ("shuffled", "reused"):
            self._random.shuffle(results)
        self.messages += results
        if not results:
            self._say("user")

    def _tag(self, kind):
        return f"{kind}{next(self._numbers)}x"

    def _chance(self, probability):
        return self._random.random() < probability

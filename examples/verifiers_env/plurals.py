"""A small verifiers taskset. It knows nothing of rolloutd.

It brings its own harness, because the bundled ones install unpinned packages when they first run.
"""

from collections.abc import Iterator
from typing import Any

import verifiers.v1 as vf
from openai import AsyncOpenAI

__all__ = ["Plurals", "SecondThoughts"]

WORDS = {
    "child": "children",
    "mouse": "mice",
    "foot": "feet",
    "tooth": "teeth",
    "goose": "geese",
    "leaf": "leaves",
    "knife": "knives",
    "city": "cities",
}


class Word(vf.TaskData):
    plural: str


class Plural(vf.Task[Word, vf.State, vf.TaskConfig]):
    @vf.reward
    async def is_right(self, trace: vf.Trace) -> float:
        return float(self.data.plural in trace.last_reply.lower())


class Plurals(vf.Taskset[Plural, vf.TasksetConfig]):
    def load(self) -> Iterator[Plural]:
        for word, plural in WORDS.items():
            data = Word(prompt=f"What is the plural of '{word}'?", plural=plural)
            yield Plural(data, self.config.task)


class SecondThoughts(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: Any,
        data: Word,
    ) -> vf.ProgramResult:
        messages: list[Any] = []
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            for question in data.prompt, "Check that, and give only the word.":
                messages.append({"role": "user", "content": question})
                reply = await client.chat.completions.create(
                    model=ctx.model, messages=messages, max_tokens=32
                )
                messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")

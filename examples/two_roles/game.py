"""One model learns two roles: one begins a question, and the other answers with yes or no."""

import re

import rolloutd

RULE = {"role": "system", "content": "Answer yes or no."}
OPENINGS = {"asker": "what|why|how|where|which|who|do|is|are|can", "answerer": "yes|no"}


async def play(context: rolloutd.AgentContext) -> None:
    question = (await context.ask("asker", context.group.messages)).message["content"]
    answer = await context.ask("answerer", [RULE, {"role": "user", "content": question}])
    said = {"asker": question, "answerer": answer.message["content"]}
    context.metadata["role_rewards"] = {
        role: bool(re.match(rf"\W*({OPENINGS[role]})\b", text, re.IGNORECASE))
        for role, text in said.items()
    }

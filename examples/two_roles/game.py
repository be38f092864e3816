"""One model learns two roles: one asks a question, and the other answers with yes or no."""

import re

import rolloutd

RULE = {"role": "system", "content": "Answer yes or no."}


async def play(context: rolloutd.AgentContext) -> None:
    question = (await context.ask("asker", context.group.messages)).message["content"]
    answer = await context.ask("answerer", [RULE, {"role": "user", "content": question}])
    context.metadata["role_rewards"] = {
        "asker": question.strip().endswith("?"),
        "answerer": bool(re.match(r"\W*(yes|no)\b", answer.message["content"], re.IGNORECASE)),
    }

// Chat messages, as a person reads them.

import { asText, element } from "./page.js";

const partText = (part) => part?.text ?? (part?.type ? `[${part.type}]` : asText(part));
const textOf = (content) => (Array.isArray(content) ? content.map(partText).join("\n") : asText(content ?? ""));

function toolCall(call) {
  const { name, arguments: given } = call?.function ?? call ?? {};
  return element("pre", "call", element("strong", "", asText(name ?? "")), `(${asText(given ?? "")})`);
}

export function conversation(messages) {
  return messages.map((message) => {
    const [role, content] = [asText(message.role ?? ""), textOf(message.content)];
    return element(
      "div",
      { class: "message", "data-role": role },
      element("span", "role", role, message.name && ` ${asText(message.name)}`),
      element(
        "div",
        "",
        message.reasoning_content && element("pre", "reasoning", asText(message.reasoning_content)),
        content && element("pre", "content", content),
        Array.isArray(message.tool_calls) && message.tool_calls.map(toolCall),
      ),
    );
  });
}

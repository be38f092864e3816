// Chat messages, as a person reads them.

import { asText, element, folded } from "./page.js";

const LONGEST_INPUT = 3000; // Characters. What the model wrote is never folded.

const partText = (part) => part?.text ?? (part?.type ? `[${part.type}]` : asText(part));

// `images` has data URIs by digest, which the buffer has made from checked images.
function shown(content, images, longest) {
  const text = (whole) => folded(whole, "content", longest);
  if (!Array.isArray(content)) return content && text(asText(content));
  return content.map((part) =>
    Object.hasOwn(images, part?.digest)
      ? element("img", { src: images[part.digest], alt: "An image that the model was shown" })
      : text(asText(partText(part))),
  );
}

function toolCall(call) {
  const { name, arguments: given } = call?.function ?? call ?? {};
  return element("pre", "call", element("strong", "", asText(name ?? "")), `(${asText(given ?? "")})`);
}

// Named values, without the empty ones.
export function notes(title, values) {
  const entries = Object.entries(values ?? {}).filter(([, value]) => (value ?? "") !== "");
  const pair = ([name, value]) => [element("dt", "", name), element("dd", "", folded(asText(value), ""))];
  return entries.length > 0 && element("div", "notes", element("h4", "", title), element("dl", "", entries.map(pair)));
}

export function conversation(messages, images) {
  return messages.map((message) => {
    const role = asText(message.role ?? "");
    return element(
      "div",
      { class: "message", "data-role": role },
      element("span", "role", role, message.name && ` ${asText(message.name)}`),
      element(
        "div",
        "",
        message.reasoning_content && element("pre", "reasoning", asText(message.reasoning_content)),
        shown(message.content, images, role === "assistant" ? Infinity : LONGEST_INPUT),
        Array.isArray(message.tool_calls) && message.tool_calls.map(toolCall),
      ),
    );
  });
}

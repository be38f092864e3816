// Chat messages, as a person reads them.

import { asText, element } from "./page.js";

const partText = (part) => part?.text ?? (part?.type ? `[${part.type}]` : asText(part));

// `images` has data URIs by digest, which the buffer has made from checked images.
function shown(content, images) {
  if (!Array.isArray(content)) return content && element("pre", "content", asText(content));
  return content.map((part) =>
    Object.hasOwn(images, part?.digest)
      ? element("img", { src: images[part.digest], alt: "An image that the model was shown" })
      : element("pre", "content", partText(part)),
  );
}

function toolCall(call) {
  const { name, arguments: given } = call?.function ?? call ?? {};
  return element("pre", "call", element("strong", "", asText(name ?? "")), `(${asText(given ?? "")})`);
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
        shown(message.content, images),
        Array.isArray(message.tool_calls) && message.tool_calls.map(toolCall),
      ),
    );
  });
}

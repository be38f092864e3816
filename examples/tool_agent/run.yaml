# A model that may call tools. It needs one that was trained to.
model: Qwen/Qwen3-0.6B
production: {strategy: async}
tasks:
  - name: shopping
    dataset:
      path: shopping.jsonl
      system_prompt: "End with 'Answer: ' and a number."
      chat_template_kwargs: {enable_thinking: false}
    group_size: 4
    sampling: {max_tokens: 512}
    agent:
      name: tool
      options: {tools: [calculator, "shop:price"], max_turns: 4}
    judge: {name: math, options: {strict: true}}

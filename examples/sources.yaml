# One model learns two things at once: the quickstart's calculator, and needle.yaml's search.
# It needs stream-rl[reasoning-gym].
run: {name: sources, dir: runs/sources, seed: 0}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}

sources:
  calculator:
    weight: 1
    data: {train: arithmetic, val: arithmetic}
    agent:
      class: stream_rl:ToolAgent
      args:
        system_prompt: Use the calculator tool, then give the answer in \boxed{}.
        examples:
          - {role: user, content: "What is 48 times 17?"}
          - {role: assistant, content: '<tool_call>{"name": "calculator", "arguments": {"expression": "48 * 17"}}</tool_call>'}
          - {role: tool, content: "816"}
          - {role: assistant, content: '\boxed{816}'}
    env:
      class: stream_rl:ToolEnvironment
      args: {tools: [calculator], reward_fn: "stream_rl:number_reward_fn", max_steps: 2}

  needle:
    weight: 3
    data:
      train: reasoning-gym/needle_haystack?min_num_statements=3&max_num_statements=3
      val: reasoning-gym/needle_haystack?min_num_statements=3&max_num_statements=3
    agent:
      class: stream_rl:ChatAgent
      args:
        examples:
          - role: user
            content: "Mira enjoys chess. Tobias dislikes olives. Yusuf adores sailing.\n\nWho dislikes olives? Reply only with a name."
          - {role: assistant, content: Tobias}
    env: {class: "stream_rl:SingleTurnEnvironment"}

rollout: {workers: 1, group_size: 8, max_staleness: 1, max_response_length: 72}
train: {updates: 14, groups_per_update: 8, lr: 5.0e-5, lr_schedule: linear, checkpoint_every: 20, val_every: 0}
learner: {max_tokens_per_row: 640}

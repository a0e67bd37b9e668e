"""The agent decides what the model is told, and what its replies mean."""

from stream_rl import ChatAgent


class Clerk(ChatAgent):
    system_prompt = "You run a stockroom. Write LOOK and an item to see its count. Then write ANSWER and the count."
    # A small model needs worked examples, or it never earns a first reward to learn from.
    examples = (
        {"role": "user", "content": "How many nails are there?"},
        {"role": "assistant", "content": "LOOK nails"},
        {"role": "user", "content": "The shelf holds 42 nails."},
        {"role": "assistant", "content": "ANSWER 42"},
        {"role": "user", "content": "Count the taps for me."},
        {"role": "assistant", "content": "LOOK taps"},
        {"role": "user", "content": "The shelf holds 305 taps."},
        {"role": "assistant", "content": "ANSWER 305"},
    )

    def action_for(self, response: str) -> tuple[str, str]:
        """Split a reply such as `LOOK nails` into its command and the rest."""
        command, _, rest = response.strip().partition(" ")
        return command, rest

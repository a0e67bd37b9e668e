// An agent in JavaScript, with no dependency. `stream-rl train examples/node_agent.yaml` runs it once for each episode.
import { json } from "node:stream/consumers";

const { OPENAI_BASE_URL, OPENAI_API_KEY, OPENAI_MODEL } = process.env;
const parameters = { type: "object", properties: { expression: { type: "string" } } };
const description = "Works out a sum, a difference or a product.";
const tools = [{ type: "function", function: { name: "calculator", description, parameters } }];
const exampleCall = { name: "calculator", arguments: '{"expression": "48 * 17"}' };

function calculator({ expression }) {
  const [, a, sign, b] = /^(\d+) ([-+*]) (\d+)$/.exec(expression) ?? [];
  return String({ "+": +a + +b, "-": a - b, "*": a * b }[sign] ?? 'Error: give an expression such as "48 * 17".');
}

async function ask(messages) {
  const response = await fetch(`${OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: { authorization: `Bearer ${OPENAI_API_KEY}`, "content-type": "application/json" },
    body: JSON.stringify({ model: OPENAI_MODEL, messages, tools }),
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body.choices[0].message;
}

const task = await json(process.stdin);
const messages = [
  { role: "system", content: "Use the calculator tool, then give the answer in \\boxed{}." },
  { role: "user", content: "What is 2 plus 2?" },
  { role: "assistant", content: "\\boxed{4}" },
  { role: "user", content: "What is 48 times 17?" },
  { role: "assistant", tool_calls: [{ id: "example", type: "function", function: exampleCall }] },
  { role: "tool", tool_call_id: "example", content: "816" },
  { role: "assistant", content: "\\boxed{816}" },
  { role: "user", content: task.question },
];
let reply = await ask(messages);
if (reply.tool_calls) {
  messages.push(reply);
  for (const call of reply.tool_calls) {
    messages.push({ role: "tool", tool_call_id: call.id, content: calculator(JSON.parse(call.function.arguments)) });
  }
  reply = await ask(messages);
}
console.log(JSON.stringify({ answer: reply.content }));

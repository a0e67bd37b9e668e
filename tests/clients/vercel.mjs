// Vercel's AI SDK, set up only by the environment that a command gets.
import { readFileSync } from "node:fs";
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const fetchAnywhere = globalThis.fetch;
globalThis.fetch = (url, options) => {
  if (new URL(url).hostname !== "127.0.0.1") throw new Error(`${url} is not on loopback`);
  return fetchAnywhere(url, options);
};

const task = JSON.parse(readFileSync(0, "utf8"));
const model = task.client === "vercel-openai" ? openai("stream-rl") : anthropic("stream-rl");
let calls = 0;
const calculator = tool({ inputSchema: z.object({ expression: z.enum(["6 * 7"]) }), execute: async () => (calls++, 42) });
const options = { model, tools: { calculator }, stopWhen: stepCountIs(2) };

const first = await generateText({ ...options, prompt: task.question });
const messages = [{ role: "user", content: task.question }, ...first.response.messages, { role: "user", content: "Sure?" }];
const onError = ({ error }) => { throw error; };
let answer = await streamText({ ...options, messages, onError }).text;
if (task.client === "vercel-openai") {
  const output = Output.object({ schema: z.object({ answer: z.enum(["41", "42"]) }) });
  answer = (await generateText({ model, output, prompt: task.question })).output.answer;
}
console.log(JSON.stringify({ answer, calls }));

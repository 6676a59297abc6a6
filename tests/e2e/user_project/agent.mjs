// A user's agent with message history, on an OpenAI-compatible model. Its tools and its scorer log each of their runs.
import { appendFileSync, readFileSync } from 'node:fs';
import { Agent } from '@mastra/core/agent';
import { createScorer } from '@mastra/core/evals';
import { createTool } from '@mastra/core/tools';
import { Memory } from '@mastra/memory';
import { z } from 'zod';

const { id, instructions, model, hasTools } = JSON.parse(readFileSync('settings.json'));
// A model override is a name in Mastra's model router, so send one of its providers to the same address.
Object.assign(process.env, { DEEPSEEK_BASE_URL: model.url, DEEPSEEK_API_KEY: 'none' });

function logged(name, action) {
  return (input) => {
    appendFileSync('live.log', `${name}\n`);
    return action(input);
  };
}

const tool = (name, inputSchema, action) =>
  createTool({ id: name, description: name, inputSchema, execute: logged(name, action) });

let tickets = 0;
const coerced = z.object({ value: z.coerce.number(), label: z.string().default('twice') });
const tools = {
  double: tool('double', coerced, ({ value }) => 2 * value),
  ticket: tool('next-ticket', z.looseObject({}), () => ({ number: ++tickets })),
  archive: tool('archive', z.object({ order: z.string() }), () => {
    throw new Error('the archive is down');
  }),
};
const polite = createScorer({ id: 'polite', description: 'Was it polite?' }).generateScore(logged('polite', () => 1));

export const support = new Agent({
  id,
  name: id,
  instructions,
  model,
  tools: hasTools ? tools : {},
  scorers: { polite: { scorer: polite } },
  defaultOptions: { modelSettings: { temperature: 0, maxRetries: 0 } },
  memory: new Memory({ options: { lastMessages: 10, generateTitle: false } }),
});

// Runs a real Mastra agent on an OpenAI-compatible model, and prints the outcome as JSON.
// Usage: node agent.mjs VERSION URL MODEL COMMAND ARGUMENT, where the commands are the functions of that name below.
// `record` leaves its database in the working directory.
import { mkdtempSync } from 'node:fs';
import { resolve } from 'node:path';
import { useInstall } from '../../fixtures/recorder/install.mjs';

const [version, url, modelId, command, argument] = process.argv.slice(2);
useInstall(new URL(`../../fixtures/recorder/${version}/`, import.meta.url));
const { Agent } = await import('@mastra/core/agent');
const { emptyLog, runInLab } = await import('../../fixtures/recorder/lab.mjs');
const { THREAD, history } = await import('../../fixtures/recorder/parts.mjs');

const model = { providerId: 'live', modelId, url };
const modelSettings = { temperature: 0 };

async function answer(agent, messages, options) {
  const { text, error } = await agent.generate(messages, { modelSettings, ...options });
  if (error) throw error;
  return text;
}

/** Send the prompts in one thread with message history. Returns the answers and the traces that Mastra stored. */
async function record({ instructions, prompts }) {
  const answers = [];
  async function play({ mastra }) {
    const agent = new Agent({ id: 'assistant', name: 'assistant', instructions, model, memory: history() });
    mastra.addAgent(agent);
    for (const prompt of prompts) answers.push(await answer(agent, prompt, THREAD));
  }
  const traces = await runInLab(play, { version, folder: mkdtempSync(resolve('mastra-')), log: emptyLog() });
  return { answers, traces };
}

/** Give the messages to a new agent without memory. */
async function ask({ instructions, messages }, options) {
  const agent = new Agent({ id: 'assistant', name: 'assistant', instructions, model });
  return answer(agent, messages, options);
}

/** Do what a replay adapter does: the envelope's messages replace the caller's input and the live instructions. */
async function replay({ instructions, inputs }) {
  const envelope = inputs.mastra_conversation_context;
  if (envelope.complete !== true) throw new Error(`the envelope is incomplete: ${envelope.reason}`);
  return ask({ instructions, messages: envelope.messages }, { instructions: [] });
}

const outcome = await { record, ask, replay }[command](JSON.parse(argument)).then(
  (value) => ({ value }),
  (error) => ({ error: error.message }),
);
// Mastra logs to standard output too, so the outcome is the last line. Its timers would keep the process alive.
process.stdout.write(`\n${JSON.stringify(outcome)}\n`, () => process.exit(0));

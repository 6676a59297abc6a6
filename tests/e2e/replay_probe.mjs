// Replays one imported session on a real Mastra 1.51.0 agent, the way a replay adapter would.
// Usage: node replay_probe.mjs REPLAY_ID, with KITARU_API_URL set.
// Prints {prompts, lookups, liveToolRuns}: what the model received, what the server was asked, and what really ran.
import { createHash } from 'node:crypto';
import { useInstall } from '../../fixtures/recorder/install.mjs';
import { call, say, scriptedModel } from '../../fixtures/recorder/model.mjs';

useInstall(new URL('../../fixtures/recorder/1.51.0/', import.meta.url));
const { Agent } = await import('@mastra/core/agent');
const { createTool } = await import('@mastra/core/tools');
const { z } = await import('zod');

async function kitaru(path, body) {
  const post = body && { method: 'POST', headers: { 'Content-Type': 'application/json' }, body: JSON.stringify(body) };
  const response = await fetch(`${process.env.KITARU_API_URL}/api/v1${path}`, post);
  if (!response.ok) throw new Error(`${path}: ${response.status} ${await response.text()}`);
  return response.json();
}

const replay = await kitaru(`/replays/${process.argv[2]}`);
const { session } = await kitaru(`/sessions/${replay.baseline_session_id}/full`);
const envelope = session.inputs.mastra_conversation_context;
if (envelope.complete !== true) throw new Error(`the envelope is incomplete: ${envelope.reason}`);

const [calls, lookups, liveToolRuns] = [[], [], []];
const double = createTool({
  id: 'double',
  description: 'Double a number.',
  inputSchema: z.object({ value: z.coerce.number(), label: z.string().default('defaulted') }),
  execute: (args) => ({ live: liveToolRuns.push(args) }),
});
const agent = new Agent({
  id: 'assistant',
  name: 'assistant',
  instructions: 'These live instructions differ from the recorded ones.',
  model: scriptedModel([call('double', { value: '3' }), say('Six.')], { calls }),
  tools: { double },
});

// The hook sees the model's raw arguments. On a miss it lets the live tool run, which the test would notice.
async function beforeToolCall({ toolName, input }) {
  lookups.push(input);
  // Kitaru's key sorts the arguments by name; there is only one here.
  const key = createHash('sha256').update(`${toolName}\0${JSON.stringify(input)}`).digest('hex');
  const { match } = await kitaru(`/replays/${replay.id}/tool-lookup`, { tool_name: toolName, cache_key: key });
  return match ? { proceed: false, output: match.result } : undefined;
}

await agent.generate(envelope.messages, { instructions: [], hooks: { beforeToolCall } });
console.log(JSON.stringify({ prompts: calls.map(({ prompt }) => prompt), lookups, liveToolRuns }));

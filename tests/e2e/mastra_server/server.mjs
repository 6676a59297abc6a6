// A real Mastra server on 127.0.0.1, filled with deterministic traces. No model service is used.
// Usage: node server.mjs CALLS, in an empty folder, with the token to demand in MASTRA_API_TOKEN.
// Once it serves, it writes {url, traces} to ready.json. The totals there come from the model's own counter.
// Even calls ask a plain question, with tags. Odd calls use the `add` tool, in one of two threads.
import { once } from 'node:events';
import { renameSync, writeFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { Mastra } from '@mastra/core';
import { Agent } from '@mastra/core/agent';
import { SimpleAuth } from '@mastra/core/server';
import { createTool } from '@mastra/core/tools';
import { createNodeServer } from '@mastra/deployer/server';
import { LibSQLStore } from '@mastra/libsql';
import { Memory } from '@mastra/memory';
import { MastraStorageExporter, Observability } from '@mastra/observability';
import { z } from 'zod';

process.env.MASTRA_TELEMETRY_DISABLED = '1';

// Every model call reports 10 input and 5 output tokens. A tool call takes two model calls.
let modelCalls = 0;
const model = {
  specificationVersion: 'v2', provider: 'mock', modelId: 'mock-model', supportedUrls: {},
  async doGenerate({ prompt, tools }) {
    modelCalls += 1;
    const useTool = tools?.length > 0 && prompt.at(-1).role === 'user';
    const part = useTool
      ? { type: 'tool-call', toolCallId: `call-${modelCalls}`, toolName: 'add', input: '{"a":2,"b":3}' }
      : { type: 'text', text: tools?.length ? 'The sum is 5.' : 'Hello.' };
    const usage = { inputTokens: 10, outputTokens: 5, totalTokens: 15 };
    return { content: [part], finishReason: useTool ? 'tool-calls' : 'stop', usage, warnings: [] };
  },
};
const add = createTool({
  id: 'add', description: 'Add two numbers.',
  inputSchema: z.object({ a: z.number(), b: z.number() }),
  execute: async ({ a, b }) => ({ sum: a + b }),
});
const greeter = new Agent({ id: 'greeter', name: 'Greeter', instructions: 'Greet the user.', model });
const calculator = new Agent({
  id: 'calculator', name: 'Calculator', instructions: 'Use the add tool.', model, tools: { add },
  memory: new Memory({ options: { lastMessages: 10, generateTitle: false } }),
});

const exporter = new MastraStorageExporter();
const auth = new SimpleAuth({ tokens: { [process.env.MASTRA_API_TOKEN]: { id: 'tester' } } });
const mastra = new Mastra({
  agents: { greeter, calculator },
  logger: false,
  storage: new LibSQLStore({ id: 'traces', url: 'file:mastra.db' }),
  observability: new Observability({ configs: { default: { serviceName: 'demo', exporters: [exporter] } } }),
  server: { host: '127.0.0.1', port: 0, auth, handleShutdownSignals: false },
});
await mastra.getStorage().init();

const traces = [];
for (let i = 0; i < Number(process.argv[2]); i += 1) {
  const before = modelCalls;
  const { agent, thread, tags } = i % 2
    ? { agent: calculator, thread: i % 4 === 1 ? 'thread-1' : 'thread-2' }
    : { agent: greeter, tags: i % 10 ? ['greeting'] : ['greeting', 'vip'] };
  const options = thread ? { memory: { thread, resource: 'user-1' } } : { tracingOptions: { tags } };
  const { traceId } = await agent.generate(`Question ${i}`, options);
  const used = modelCalls - before;
  const totals = { modelCalls: used, toolCalls: used - 1, inputTokens: 10 * used, outputTokens: 5 * used };
  traces.push({ traceId, agent: agent.id, thread, tags, totals });
  await sleep(2); // No two traces start in the same millisecond.
}

// The exporter writes in batches: announce the URL only once every span is stored and ended.
const store = await mastra.getStorage().getStore('observability');
for (const trace of traces) {
  while (!trace.startedAt) {
    await exporter.flush();
    const spans = (await store.getTrace({ traceId: trace.traceId }))?.spans;
    if (spans?.every((span) => span.isEvent || span.endedAt)) {
      trace.startedAt = spans.find((span) => !span.parentSpanId).startedAt;
    } else {
      await sleep(100);
    }
  }
}

const server = await createNodeServer(mastra, { tools: {} });
if (!server.listening) await once(server, 'listening');
writeFileSync('ready.tmp', JSON.stringify({ url: `http://127.0.0.1:${server.address().port}`, traces }));
renameSync('ready.tmp', 'ready.json');

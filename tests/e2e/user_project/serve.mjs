// Plays the turns in turns.json on the Mastra of index.mjs, and serves their traces at MASTRA_HOST and PORT.
// A turn is the arguments of `generate`. Once it serves, it writes the messages of their errors to errors.json.
import { readFileSync, renameSync, writeFileSync } from 'node:fs';
import { createNodeServer } from '@mastra/deployer/server';
import { mastra } from './index.mjs';

await mastra.getStorage().init();
const errors = [];
for (const turn of JSON.parse(readFileSync('turns.json'))) {
  const { error } = await mastra.getAgent('support').generate(...turn).catch((error) => ({ error }));
  if (error) errors.push(error.message);
}
await mastra.observability.getDefaultInstance().flush();
await createNodeServer(mastra, { tools: {} });
writeFileSync('errors.tmp', JSON.stringify(errors));
renameSync('errors.tmp', 'errors.json');

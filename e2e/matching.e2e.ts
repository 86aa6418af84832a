import { readFileSync } from 'node:fs';
import { beforeAll, expect, test } from '@jest/globals';
import { parseAllDocuments } from 'yaml';
import { createResource, install, withTestNamespace } from './harness.ts';

beforeAll(install);

function judgePair({ messages }) {
  const kinds = messages
    .at(-1)
    .content.toLowerCase()
    .match(/kettle|toaster|lamp/g);
  return JSON.stringify({ same: kinds[0] === kinds[1] });
}

test(
  'the match example runs, and so do split, embeddings, vector search and k-means',
  withTestNamespace({ respond: judgePair }, async (t) => {
    const example = parseAllDocuments(readFileSync('examples/match.yaml', 'utf8')).map((document) => document.toJS());
    await t.apply(t.createModel(), ...example);
    await t.waitForCondition('AgentJob', 'match-products', 'Complete');
    const products = await t.readRows('matched-products');
    expect(Object.fromEntries(products.map((row) => [row.right_id, Number(row.left_id)]))).toEqual({
      a: 1,
      b: 1,
      c: 2,
      d: 3,
    });
    expect((await t.readRows('clustered-offers')).map(({ cluster }) => cluster)).toEqual(['a', 'a', 'c', 'd']);

    t.sim.configure({ respond: undefined });
    await t.apply(
      createResource('Model', 'embeddings', { baseURL: t.sim.url, model: 'sim', protocol: 'Embeddings' }),
      createResource('SubtaskTemplate', 'embed', { model: 'embeddings', prompt: '{{ name }}' }),
      createResource('AgentJob', 'themes', {
        steps: [
          { name: 'chunks', forEach: 'offers', split: { column: 'name', maxTokens: 100 } },
          { name: 'vector', template: 'embed', forEach: 'chunks' },
          { name: 'nearest', match: { left: 'vector', columns: ['vector'], topK: 1 } },
          { name: 'themes', cluster: { from: 'vector', columns: ['vector'], count: 3 } },
        ],
        outputs: [{ name: 'nearest', from: 'nearest' }, { name: 'themes' }],
      }),
    );
    await t.waitForCondition('AgentJob', 'themes', 'Complete');
    expect((await t.readRows('nearest'))[0]).toMatchObject({ left_id: 'a', right_id: 'b' });
    expect((await t.readRows('themes')).map(({ cluster }) => cluster)).toEqual([0, 0, 1, 2]);
  }),
);

// These values are in released stores and statuses. A change to one makes users pay again for unchanged requests.
import { expect, test } from '@jest/globals';
import { computeGraphHash, getServedWorkflow } from '../../agents/workflow/workflow.ts';
import { KINDS } from '../../api/v1alpha1/kinds.ts';
import { createLocalFixture } from '../../testing/local-fixture.ts';
import { computeInputsHash, computeWorkHash } from '../snapshot.ts';

const MODEL = { baseURL: 'https://api.example.com/v1/', parameters: { temperature: 0, max_tokens: 64 } };
const ROWS = [{ team: 'a', text: 'Grüße, "quoted"\nline 2', price: 1.5, tags: ['x', { y: null }] }];
const SCHEMA = {
  $schema: 'https://json-schema.org/draft/2020-12/schema',
  $defs: { Label: { enum: ['b', 'a'], type: 'string' } },
  type: 'object',
  required: ['reason', 'label'],
  properties: {
    score: { anyOf: [{ type: 'number', maximum: 5 }, { type: 'null' }], default: null },
    label: { $ref: '#/$defs/Label' },
    reason: { type: 'string' },
  },
};
const GRAPH = {
  model: 'm',
  agents: [{ name: 'agent', system: 'Answer.' }],
  nodes: [{ name: 'first', agent: 'agent' }],
  exit: { agent: 'agent' },
};

const EXPECTED_CACHE_KEYS = {
  'a cache revision': ['ef1d0311590b35567510ac9246e278bb/9666e5f7f59049b5087e5327f97c4ba3'],
  'a graph': ['768cfb743b0b789da910a495dd0e7e97/9666e5f7f59049b5087e5327f97c4ba3'],
  'a group': ['79cd285a2e015b086628d213678a617e/3685131b439b56f35f0c81a6a7fccb97'],
  'a system prompt and a schema': ['0c82340c32ca008bff5ecb414b162c5d/31f6a5ddd2ed947c0b6b650d689ad3b3'],
  'duplicate rows at the default temperature': [
    '67fb9ec63714ee18edddc009fc3b1a1c/6f15746a54c65546b7054947e9338a66',
    '67fb9ec63714ee18edddc009fc3b1a1c/9666e5f7f59049b5087e5327f97c4ba3',
  ],
  helpers: ['14f9571eaed34bc048aa3e717853e16e/1827d545951294d99a4fafccb71b4227'],
  'plain text': ['79cd285a2e015b086628d213678a617e/9666e5f7f59049b5087e5327f97c4ba3'],
  replicas: [
    '79cd285a2e015b086628d213678a617e/9666e5f7f59049b5087e5327f97c4ba3',
    '79cd285a2e015b086628d213678a617e/e8c1a6724aa972243e72a6a820369877',
  ],
  'tags, filters and nested cells': ['79cd285a2e015b086628d213678a617e/f1a91e21df1137ed039448b0de85e4b8'],
};

/** Runs one step, and returns each committed response's "partition/key". */
async function collectCacheKeys({ template, step, rows = ROWS, ...options }) {
  const { run, store } = await createLocalFixture();
  const completion = { text: '{"reason":"r","label":"a"}', tokens: { input: 1, output: 1, cached: 0 } };
  await run({
    id: 'run',
    data: { rows },
    model: MODEL,
    templates: { template: { prompt: '{{ text }}', ...template } },
    steps: [{ name: 'step', template: 'template', forEach: 'rows', ...step }],
    host: { executor: () => ({ execute: async () => completion, close() {} }) },
    ...options,
  });
  const cacheKeys = [];
  for (const segmentKey of await store.list('answers/')) {
    const requestKeys = (await store.get(segmentKey)).toString().match(/^[0-9a-f]{32}/gm);
    cacheKeys.push(...requestKeys.map((requestKey) => `${segmentKey.split('/')[1]}/${requestKey}`));
  }
  return cacheKeys.sort((a, b) => (a < b ? -1 : 1));
}

test.each(
  Object.entries({
    'plain text': {},
    'a system prompt and a schema': { template: { system: 'Team {{ team }}.', output: { schema: SCHEMA } } },
    'tags, filters and nested cells': {
      template: { prompt: '{% if price > 1 %}{{ text | upcase }}{% endif %} {{ tags }} {{ price }}' },
    },
    'a cache revision': { template: { cache: { revision: '2' } } },
    replicas: { step: { replicas: 2 } },
    'duplicate rows at the default temperature': { rows: [...ROWS, ...ROWS], model: { baseURL: MODEL.baseURL } },
    'a group': {
      template: { prompt: '{{ team }}:{% for row in rows %} {{ row.text }}{% endfor %}' },
      step: { groupBy: ['team'] },
    },
    helpers: { template: { helpers: [{ name: 'helper', description: 'Helps.' }] } },
    'a graph': {
      template: { workflowGraph: 'graph' },
      workflows: { graph: getServedWorkflow(KINDS.WorkflowGraph.spec.parse(GRAPH)) },
    },
  }),
)('cache keys of %s', async (name, options) => {
  expect(await collectCacheKeys(options)).toEqual(EXPECTED_CACHE_KEYS[name]);
});

test('workHash', () => {
  const jobs = [
    {
      steps: [
        { name: 'map', template: 'template', forEach: 'rows', explode: 'items' },
        { name: 'count', sql: 'SELECT count(*) FROM map' },
      ],
      outputs: [{ name: 'out', contract: { rows: 1 }, export: { volume: { claimName: 'claim', path: 'out.csv' } } }],
      budget: { cost: 1 },
    },
    { task: { prompt: 'Summarize.', manager: 'm' }, sample: 5, runId: 'b', tolerateFailures: 2 },
  ];
  expect(jobs.map((job) => computeWorkHash(KINDS.AgentJob.spec.parse(job)))).toEqual([
    '4dcbdfc5784cae45',
    '115af3c9f6633797',
  ]);
});

test('inputsHash', () => {
  const inputs = {
    tables: { rows: { digest: `sha256:${'0'.repeat(64)}`, rows: 1, columns: [] } },
    templates: { template: KINDS.SubtaskTemplate.spec.parse({ model: 'm', prompt: 'p', output: { schema: SCHEMA } }) },
    models: { m: KINDS.Model.spec.parse({ ...MODEL, model: 'id', contextWindow: 8192 }) },
    workflows: { graph: getServedWorkflow(KINDS.WorkflowGraph.spec.parse(GRAPH)) },
  };
  expect(computeInputsHash(inputs)).toEqual('94fbb61554726de8');
});

test('graphHash', () => {
  const score = { match: 'exact', expected: '{{ expected }}' };
  const optimize = { table: 'rows', query: '{{ text }}', score, budget: { tokens: 1 }, maxQualityDrop: 0.1 };
  expect(computeGraphHash(KINDS.WorkflowGraph.spec.parse({ ...GRAPH, optimize }))).toEqual('825a3d3d46');
});

import { readFileSync } from 'node:fs';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { parseAllDocuments } from 'yaml';
import { startModel } from '../hack/model/server.ts';
import { HOST, install, withTestNamespace } from './harness.ts';

let model;
beforeAll(async () => {
  await install();
  model = await startModel({ host: HOST });
});
afterAll(() => model?.close());

test(
  'the demo job completes in the cluster on a real model, and its responses come from the rows',
  withTestNamespace({}, async (t) => {
    const demo = parseAllDocuments(readFileSync('examples/demo.yaml', 'utf8')).map((document) => document.toJS());
    const getSpec = (expected) => demo.find(({ kind }) => kind === expected).spec;
    Object.assign(getSpec('Model'), { baseURL: model.url, model: model.id });
    await t.apply(...demo);
    const { status } = await t.waitForCondition('AgentJob', 'read-orders', 'Complete');
    expect(status.progress).toMatchObject({ succeeded: 20, failed: 0 });

    const rows = await t.readRows('orders');
    expect(rows).toMatchObject(getSpec('DataTable').source.inline);
    const grounded = rows.filter(({ text, product, quantity, city }) =>
      [product, quantity, city].every((field) => field && text.includes(field)),
    );
    // Another CPU rounds differently, and may tip a response or two.
    expect(grounded.length).toBeGreaterThanOrEqual(17);
  }),
);

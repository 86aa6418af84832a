import { once } from 'node:events';
import { createServer } from 'node:http';
import { GetObjectCommand, PutObjectCommand } from '@aws-sdk/client-s3';
import { beforeAll, expect, test } from '@jest/globals';
import { startS3 } from '../operator/testing/s3-server.ts';
import { createResource, HOST, install, parseJsonLines, runCommand, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createSecret, createTemplate, createTickets, createTicketTable } from './redaction.ts';

beforeAll(install);

const table = (name, source) => createResource('DataTable', name, { source });
const optIn = (object) => ({
  ...object,
  metadata: { ...object.metadata, labels: { 'apwa.dev/allow-tables': 'true' } },
});

test.concurrent(
  'a scheduled job reads an S3 prefix beneath a derived table, exports to it, and pays for new rows only',
  withTestNamespace({}, async (t) => {
    const s3 = await startS3(HOST);
    try {
      const at = (key) => ({ bucket: s3.bucket, key, endpoint: s3.endpoint, secretName: 's3' });
      const put = (Key, rows) =>
        s3.client.send(
          new PutObjectCommand({ Bucket: s3.bucket, Key, Body: rows.map((row) => JSON.stringify(row)).join('\n') }),
        );
      const exported = async () => {
        const { Body } = await s3.client.send(new GetObjectCommand({ Bucket: s3.bucket, Key: 'out/clean.jsonl' }));
        return parseJsonLines(await Body.transformToString());
      };
      await put('in/1.jsonl', createTickets(500));
      await t.apply(
        optIn(createSecret('s3', s3.secret)),
        t.createModel(),
        createTemplate(),
        table('arrivals', { s3: at('in/') }),
        createResource('DataTable', 'tickets', {
          derive: { from: ['arrivals'], sql: 'SELECT id, text FROM arrivals' },
        }),
        createJob({ outputs: [{ name: 'clean-tickets', export: { s3: at('out/clean.jsonl') } }] }),
      );
      await t.waitForCondition('AgentJob', 'redact', 'Complete');
      expect(await exported()).toHaveLength(500);

      await put('in/2.jsonl', createTickets(505).slice(500));
      await t.patch('AgentJob', 'redact', { schedule: '*/5 * * * * *' });
      const second = await waitUntil('a second run', () =>
        t.history.find(({ status }) => status.runNumber === 2 && status.ended),
      );
      expect(second.status).toMatchObject({ ended: { as: 'Complete' }, progress: { succeeded: 505, reused: 500 } });
      expect(await exported()).toHaveLength(505);
      expect(t.sim.stats().requests).toBe(505);
      expect(t.getLatest('DataTable', 'arrivals').metadata.generation).toBe(1);
    } finally {
      await s3.close();
    }
  }),
);

test.concurrent(
  'a ConfigMap that comes late and a URL load, and a bad file or a borrowed account is explained',
  withTestNamespace({}, async (t) => {
    const server = createServer((request, response) =>
      response.end(request.url === '/good.csv' ? 'id,price\n007,1.10\n' : 'id,price\n1,2\nprivate,3,4\n'),
    ).listen(0, HOST);
    await once(server, 'listening');
    try {
      const url = (name) => `http://${HOST}:${server.address().port}/${name}`;
      await t.apply(
        table('late', { configMap: { name: 'files' } }),
        table('fetched', { url: url('good.csv') }),
        table('ragged', { url: url('bad.csv') }),
        table('borrowed', { s3: { bucket: 'data', key: 'a.csv', endpoint: url(''), serviceAccountName: 'default' } }),
      );
      await t.waitForCondition('DataTable', 'late', 'Stalled');
      await t.apply(
        optIn({
          apiVersion: 'v1',
          kind: 'ConfigMap',
          metadata: { name: 'files' },
          data: { 'a.csv': 'n\n1\n', 'b.csv': 'n\n2\n' },
        }),
      );

      await t.waitForCondition('DataTable', 'borrowed', 'ServiceAccountNotAllowed');
      const ragged = await t.waitForCondition('DataTable', 'ragged', 'Stalled');
      expect(JSON.stringify(ragged.status)).not.toContain('private');
      await expect(t.readRows('ragged')).rejects.toThrow('raggedRows');
      await t.waitForCondition('DataTable', 'fetched', 'Ready');
      expect(await t.readRows('fetched')).toEqual([{ id: '007', price: '1.10' }]);
      await t.waitForCondition('DataTable', 'late', 'Ready');
      expect(await t.readRows('late')).toEqual([{ n: '1' }, { n: '2' }]);
    } finally {
      server.close();
    }
  }),
);

test.concurrent(
  'a job with no model exports to a volume, and a table reads the file back',
  withTestNamespace({}, async (t) => {
    const volume = { claimName: 'files', path: 'out/tickets.csv' };
    const spec = { accessModes: ['ReadWriteOnce'], resources: { requests: { storage: '1Mi' } } };
    await t.apply(
      optIn({ apiVersion: 'v1', kind: 'PersistentVolumeClaim', metadata: { name: 'files' }, spec }),
      createTicketTable(3),
      createJob({
        steps: [{ name: 'all', sql: 'SELECT id, text FROM tickets' }],
        outputs: [{ name: 'copy', export: { volume } }],
      }),
    );
    await t.waitForCondition('AgentJob', 'redact', 'Complete');
    await t.apply(table('back', { volume }));
    await t.waitForCondition('DataTable', 'back', 'Ready');
    expect(await t.readRows('back')).toEqual(createTickets(3));
  }),
);

test.concurrent(
  "a viewer's role reads tables but cannot push, and another namespace has none of them",
  withTestNamespace({}, async (t) => {
    const path = await t.writeFile('tickets.json', JSON.stringify(createTickets(3)));
    await t.apwa('table', 'push', 'tickets', path);
    expect(await t.apwa('table', 'describe', 'tickets')).toContain('3 rows');

    await t.kubectl('create', 'serviceaccount', 'analyst');
    await t.kubectl(
      'create',
      'rolebinding',
      'analyst',
      '--clusterrole=apwa-viewer',
      `--serviceaccount=${t.namespace}:analyst`,
    );
    const config = JSON.parse(
      await runCommand('kubectl', ['config', 'view', '--raw', '--minify', '--flatten', '-o', 'json']),
    );
    config.users[0].user = { token: (await t.kubectl('create', 'token', 'analyst')).trim() };
    const asAnalyst = ['--kubeconfig', await t.writeFile('kubeconfig', JSON.stringify(config))];
    expect(parseJsonLines(await t.apwa('table', 'get', 'tickets', ...asAnalyst))).toEqual(createTickets(3));
    await expect(t.apwa('table', 'push', 'more', path, ...asAnalyst)).rejects.toThrow('--clusterrole apwa-editor');

    const { digest } = t.getLatest('DataTable', 'tickets').status;
    await withTestNamespace({}, async (other) => {
      await other.apply(table('tickets', { stored: { digest } }));
      await other.waitForCondition('DataTable', 'tickets', 'VersionNotStored');
    })();
  }),
);

import { beforeAll, expect, test } from '@jest/globals';
import { startPostgres } from '../operator/testing/postgres-server.ts';
import { authority, TEST_CREDENTIALS } from '../operator/testing/tls.ts';
import { createResource, HOST, install, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createSecret, createTemplate } from './redaction.ts';

beforeAll(install);

test(
  'a scheduled job reads a PostgreSQL table over TLS, upserts its results, and requests only new rows',
  withTestNamespace({}, async (t) => {
    const server = await startPostgres(HOST, TEST_CREDENTIALS);
    try {
      const insertTickets = (first, last) =>
        server.client.query("INSERT INTO tickets SELECT n, 'Ticket ' || n FROM generate_series($1::int, $2) AS n", [
          first,
          last,
        ]);
      const countResults = async () =>
        (await server.client.query('SELECT count(redacted)::int FROM results')).rows[0].count;
      await server.client.query('CREATE TABLE tickets (id int PRIMARY KEY, text text NOT NULL)');
      await insertTickets(1, 500);
      const connection = { secretName: 'db', host: HOST, port: server.port };
      const target = { ...connection, table: 'results', mode: 'Upsert', keyColumns: ['id'] };
      await t.apply(
        createSecret('db', { DATABASE_URL: `${server.url}?sslmode=verify-ca`, 'ca.crt': authority.rootCertificate }),
        t.createModel(),
        createTemplate(),
        createResource('DataTable', 'tickets', {
          source: { postgres: { ...connection, query: 'SELECT id, text FROM tickets ORDER BY id' } },
        }),
        createJob({ outputs: [{ name: 'clean-tickets', columns: ['id', 'redacted'], export: { postgres: target } }] }),
      );
      await t.waitForCondition('DataTable', 'tickets', 'SecretNotAllowed');
      await t.kubectl('label', 'secret', 'db', 'apwa.dev/allow-tables=true');
      await t.waitForCondition('DataTable', 'tickets', 'Ready');
      await t.waitForCondition('AgentJob', 'redact', 'Complete');
      expect(await countResults()).toBe(500);

      await insertTickets(501, 505);
      await t.patch('AgentJob', 'redact', { schedule: '*/5 * * * * *' });
      const secondRun = await waitUntil('a second run', () =>
        t.history.find(({ status }) => status.runNumber === 2 && status.ended),
      );
      expect(secondRun.status).toMatchObject({ ended: { as: 'Complete' }, progress: { succeeded: 505, reused: 500 } });
      expect([await countResults(), t.sim.stats().requests]).toEqual([505, 505]);
      expect(JSON.stringify(t.history)).not.toContain(server.password);
    } finally {
      await server.close();
    }
  }),
);
